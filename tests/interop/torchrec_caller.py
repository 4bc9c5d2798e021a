"""A DLRM and a sequence lookup, whole and sharded, on FBGEMM's TBE and then on ours."""

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import ParameterConstraints
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.models.dlrm import DLRM
from torchrec.quant.embedding_modules import (
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types as split_scale_and_bias,
)

import genai_ops

set_propogate_device(True)  # Or else shards go to GPUs.
FEATURES = ["f0", "f1", "f2"]
lengths = torch.randint(0, 9, (3 * 16,), dtype=torch.int32)
SPARSE = KeyedJaggedTensor(
    FEATURES, torch.randint(500, (int(lengths.sum()),), dtype=torch.int32), lengths=lengths
)
DENSE = torch.randn(16, 4)


class Sequences(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = EmbeddingCollection(
            [
                EmbeddingConfig(500, 32, f"t{i}", feature_names=[name])
                for i, name in enumerate(FEATURES)
            ]
        )

    def forward(self, _, sparse):
        return torch.cat([each.values() for each in self.tables(sparse).values()])


def dlrm():
    poolings = PoolingType.SUM, PoolingType.SUM, PoolingType.SUM
    tables = [
        EmbeddingBagConfig(500, 32, f"t{i}", feature_names=[name], pooling=poolings[i])
        for i, name in enumerate(FEATURES)
    ]
    return DLRM(EmbeddingBagCollection(tables), 4, [16, 32], [16, 1])


def predictions(make, sharding):
    torch.manual_seed(0)
    model = make()
    if sharding:
        split_scale_and_bias(model, [EmbeddingBagCollection, EmbeddingCollection])
    kinds = {"t1": torch.quint4x2} | ({} if sharding else {"t2": torch.float16})
    model = quantize_inference_model(model, per_table_weight_dtype=kinds if make is dlrm else None)
    if sharding:
        state = {key: value for key, value in model.state_dict().items() if ".tbes." not in key}
        constraints = {f"t{i}": ParameterConstraints([sharding]) for i in range(3)}
        model, _ = shard_quant_model(model, 2, "cpu", "cpu", constraints=constraints)
        model.load_state_dict(state, strict=False)
    with torch.profiler.profile() as profile, torch.no_grad():
        result = model(DENSE, SPARSE)
    names = [event.name for event in profile.events()]
    return result, (
        names.count("genai_ops::tbe_lookup"),
        sum(name.startswith("fbgemm::int_nbit") for name in names),
    )


CASES = [
    (make, sharding) for make in (dlrm, Sequences) for sharding in (None, "table_wise", "row_wise")
]
theirs = [predictions(*case) for case in CASES]
genai_ops.compat.install_in_torchrec()
for case, (expected, calls) in zip(CASES, theirs, strict=True):
    actual, our_calls = predictions(*case)
    assert our_calls == calls[::-1], (case, our_calls, calls)
    assert our_calls[0] > 0 == our_calls[1]
    assert expected.std() > 0
    assert torch.equal(actual, expected), case
print("done")
