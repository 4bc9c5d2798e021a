"""Tables, lookups and sparse features that the tests share."""

import torch
from hypothesis import strategies as st

from genai_ops._backends import LIBRARIES, use_kernel
from genai_ops.tbe import (
    EmbeddingLocation,
    IntNBitTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    SparseType,
)
from genai_ops.tbe.quantize import table_rows

FLOAT_OUTPUTS = (SparseType.FP32, SparseType.FP16, SparseType.BF16)
INDEX_TYPES = st.sampled_from([torch.int32, torch.int64])
WIDTHS = [4, 24, 32, 36, 64, 72, 96, 124, 128, 252, 256, 320, 384, 508, 512, 576, 768, 1024]
INT4_WIDTHS = [32, 56, 64, 96, 120, 128, 248, 256, 320, 384, 512, 576, 768, 1024]


def empty_module(*tables, **options):
    """From (rows, dim, type) for each table, on the back end's device."""
    device = torch.empty(0).device
    location = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
    specs = [(f"t{i}", *table, location) for i, table in enumerate(tables)]
    return IntNBitTableBatchedEmbeddingBagsCodegen(specs, device=device, **options)


def random_module(*tables, **options):
    module = empty_module(*tables, **options)
    module.fill_random_weights()
    return module


def exact_module(*tables, **options):
    """Its values are small multiples of a quarter, so their sums are exact in any order."""
    module = empty_module(*tables, **options)
    module.initialize_weights()
    for (codes, header), table in zip(
        module.split_embedding_weights(), module.embedding_specs, strict=True
    ):
        if header is None:
            values = torch.randint(-8, 9, (table.rows, table.dim)) / 4
            codes.copy_(table_rows("values", values, table.type, (4, 7)))
        else:
            codes.random_(256)
            header.copy_((torch.randint(-4, 5, (table.rows, 2)) / 4).half().view(torch.uint8))
    return module


def random_inputs(module, batch, longest, dtype=torch.int64, pruned=0.1):
    """Indices and offsets, with some empty bags."""
    indices, lengths = [], []
    for t in module.feature_table_map:
        mapping = module._remappings()[t]
        lengths.append(torch.randint(-longest // 4, longest + 1, (batch,)).clamp(min=0))
        own = torch.randint(
            module.embedding_specs[t].rows if mapping is None else len(mapping),
            (int(lengths[-1].sum()),),
        )
        indices.append(own.masked_fill(torch.rand(len(own)) < pruned, -1))
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)
    return torch.cat(indices).to(dtype), offsets.to(dtype)


def tuning_choices(backend, pooling):
    """A context for each unroll factor, or each prefetch distance, that the back end has."""
    kind = "no_bag" if pooling is PoolingMode.NONE else "pooled"
    names = [
        name
        for name in LIBRARIES[backend].loaded.choices.split()
        if name.startswith((kind, "prefetch"))
    ]
    assert len(names) >= 3
    return [use_kernel(name) for name in names]


@st.composite
def module_arguments(draw, types=tuple(SparseType)):
    """The tables and the options of a module."""
    pooling, dims = draw(st.sampled_from(PoolingMode)), st.integers(1, 40).map(lambda n: 4 * n)
    dims = st.just(draw(dims)) if pooling is PoolingMode.NONE else dims
    tables = draw(
        st.lists(
            st.tuples(st.integers(1, 30), dims, st.sampled_from(types)), min_size=1, max_size=4
        )
    )
    again = draw(st.lists(st.integers(0, len(tables) - 1), max_size=2))
    return tables, {
        "pooling_mode": pooling,
        "feature_table_map": draw(st.permutations([*range(len(tables)), *again])),
        "output_dtype": draw(st.sampled_from(FLOAT_OUTPUTS)),
        "row_alignment": draw(st.sampled_from([None, 16])),
    }


@st.composite
def bucketize_arguments(draw):
    """Of the inference op, by name. Some bags are longer than a wave."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    features, buckets = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 8, 70]))
    index_type, length_type = draw(INDEX_TYPES), draw(INDEX_TYPES)

    def each_feature(values, dtype=index_type):
        return torch.tensor([draw(values) for _ in range(features)], dtype=dtype)

    def maybe(value):
        return value if draw(st.booleans()) else None

    batches = maybe(each_feature(st.integers(0, 4), length_type))
    bags = features * draw(st.integers(1, 4)) if batches is None else int(batches.sum())
    lengths = torch.randint(0, draw(st.sampled_from([1, 5, 150])), (bags,), dtype=length_type)
    largest = draw(st.sampled_from([20, 3000, torch.iinfo(index_type).max]))
    indices = torch.randint(-largest // 10, largest, (int(lengths.sum()),), dtype=index_type)
    starts = torch.randint(0, 30, (features, buckets + 1)).cumsum(1)
    return {
        "lengths": lengths,
        "indices": indices,
        "bucketize_pos": draw(st.booleans()),
        "sequence": draw(st.booleans()),
        "block_sizes": each_feature(st.sampled_from([0, 1, 7, 400, 2**22 + 1])),
        "my_size": buckets,
        "weights": maybe(
            torch.randn(len(indices), dtype=draw(st.sampled_from([torch.float32, torch.float64])))
        ),
        "batch_size_per_feature": batches,
        "block_bucketize_pos": maybe(
            list((starts + torch.arange(buckets + 1) - starts[:, :1]).to(index_type))
        ),
        "return_bucket_mapping": draw(st.booleans()),
        "keep_orig_idx": draw(st.booleans()),
        "total_num_blocks": maybe(each_feature(st.integers(1, 3)) * buckets),
        "keep_orig_idx_per_feature": maybe(each_feature(st.booleans(), torch.bool)),
    }
