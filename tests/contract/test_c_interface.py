"""The C interface gives what Python gives, in buffers of exactly the size that it asks for."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import genai_ops
from c_interface import ENUMS, Context, Failure, Weight, described, library, struct
from genai_ops import weights
from genai_ops.nn import ALL_RECIPES, ExpertWeights
from genai_ops.reference.linear import rounded, rounded_to_int8
from genai_ops.tbe import PoolingMode, SparseType
from genai_ops.weights.recipes import FORMATS
from sparse import exact_module, random_inputs
from support import BF16, E4M3, FLOATS, assert_same, integers, laid_out, powers_of_two

pytestmark = pytest.mark.best_cpu_only
QUANTIZING = [name for name, row in FORMATS.items() if row.quantizes_input]
ENUMS_OF_ROWS = {name.removeprefix("ROWS_"): ENUMS[name] for name in ENUMS if "ROWS_" in name}
FOR_EXPERTS = [name for name in (*ALL_RECIPES, "bf16") if name != "tensorwise"]


@pytest.fixture
def context(backend):
    return Context(backend)


def quantized(recipe, *shape):
    """The floats that a random weight [..., N, K] stands for, its parts for C, and its matrices."""
    w = torch.randn(shape).to(BF16)
    if recipe == "bf16":
        return w.double(), {"codes": w}, None
    with genai_ops.use_backend("cpu"):
        each = [weights.quantize(one.cpu(), recipe) for one in w.reshape(-1, *shape[-2:])]

    def stacked(tensors):
        whole = torch.stack(tensors).to(w.device)
        return whole if len(shape) == 3 else whole[0]

    parts = {"codes": stacked([q.codes for q in each]), "scales": stacked([q.scale for q in each])}
    if recipe == "nvfp4":
        parts["factor"] = stacked([1 / q.global_scale for q in each])
    return stacked([q.dequantize(torch.float64) for q in each]), parts, each


def input_of(x, recipe):
    return x.to(BF16).double() if recipe == "bf16" else rounded(x, recipe, is_input=True)


def assert_near(y, x, w, bias=0):
    """A mixed-input kernel may round each weight to bf16, and every kernel rounds its result."""
    exact = x @ w.mT + bias
    allowed = 2**-8 * (x.abs() @ w.abs().mT) / 4 + 2**-8 * exact.abs()
    assert ((y.double() - exact).abs() <= allowed).all()


@pytest.mark.in_turn
@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_quantize_gives_pythons_bytes(context, recipe):
    for dtype, layout in zip(FLOATS, ("contiguous", "transposed", "padded rows"), strict=True):
        w = torch.randn(5, 160).to(dtype)
        expected = weights.quantize(w, recipe)
        codes, scales = (laid_out(torch.zeros_like(each), layout) for each in expected[:2])
        given = {"codes": codes, "scales": scales, "global_scale": expected.global_scale}
        context.quantize(recipe=recipe, x=laid_out(w, layout), **given)
        assert_same([codes, scales], list(expected[:2]))


@pytest.mark.in_turn
@pytest.mark.parametrize("m", [1, 70])
@pytest.mark.parametrize("recipe", [*ALL_RECIPES, "bf16"])
def test_gemm(context, recipe, m):
    (w, parts, _), bias = quantized(recipe, 21, 192), torch.randn(21)
    weight = context.pack(recipe, bias=bias, **parts)
    for each in parts.values():
        each.view(torch.uint8).zero_()  # It has its own copies.
    forms = [(BF16, BF16, "contiguous"), (torch.float32, torch.float16, "padded rows")]
    for x_dtype, y_dtype, layout in [*forms, (torch.float16, torch.float32, "transposed")]:
        x = laid_out(torch.randn(m, 192).to(x_dtype), layout)
        y = context.gemm(x=x, weight=weight, y=laid_out(torch.empty(m, 21, dtype=y_dtype), layout))
        assert_near(y, input_of(x, recipe), w, bias)


@pytest.mark.in_turn
@pytest.mark.parametrize("sizes", [[3, 0, 2], [80, 1, 30]], ids=["few", "many"])
@pytest.mark.parametrize("recipe", FOR_EXPERTS)
def test_grouped_gemm(context, recipe, sizes):
    (w, parts, _), bias = quantized(recipe, 3, 21, 192), torch.randn(3, 21).to(BF16)
    x, y = torch.randn(sum(sizes) + 2, 192).to(BF16), torch.full((sum(sizes) + 2, 21), 7.0)
    weight = context.pack(recipe, bias=bias, **parts)
    context.gemm(x=x, weight=weight, y=y, group_sizes=torch.tensor(sizes, dtype=torch.int32))
    *groups, rest = y.split([*sizes, 2])
    for own, rows, *operands in zip(groups, x[:-2].split(sizes), w, bias, strict=True):
        assert_near(own, input_of(rows, recipe), *operands)
    assert (rest == 7).all()


@pytest.mark.in_turn
@pytest.mark.parametrize("recipe", QUANTIZING)
def test_an_input_that_is_quantized_first(context, recipe):
    w, parts, _ = quantized(recipe, 21, 192)
    x, row = torch.randn(2, 3, 192), FORMATS[recipe]
    own = library.genai_ops_context_fp8(context.pointer)
    fp8 = E4M3 if own == ENUMS["FLOAT8_E4M3FN"] else torch.float8_e4m3fnuz
    codes = torch.empty(x.shape, dtype=fp8 if row.is_fp8 else torch.int8)
    scales = torch.empty({"groupwise": (6, 2), "tensorwise": (1,)}.get(recipe, (2, 3)))
    context.quantize(recipe=recipe, is_input=1, x=x, codes=codes, scales=scales)
    weight = context.pack(recipe, **parts)
    y = context.gemm(x=codes, x_scales=scales, weight=weight, y=torch.empty(2, 3, 21))
    assert_near(y.flatten(0, 1), rounded(x.flatten(0, 1), recipe, True, fp8), w)


@pytest.mark.parametrize("scale_dtype", FLOATS)
def test_int4_with_zero_points_and_other_groups_is_exact(context, scale_dtype):
    codes = torch.randint(256, (18, 64), dtype=torch.uint8)
    scales, zeros = powers_of_two(18, 2).to(scale_dtype), torch.randint(-8, 8, (18, 2)).char()
    w = weights.QuantizedWeight(codes, scales, "int4", zero_point=zeros).dequantize()
    x, weight = integers(3, 128, dtype=BF16), context.pack("int4", codes, scales, zero_points=zeros)
    assert_same(context.gemm(x=x, weight=weight, y=torch.empty(3, 18)), x.float() @ w.T)


def test_int8_activations(context):
    (w, parts, _), x = quantized("int4", 21, 192), torch.randn(3, 192)
    weight = context.pack("int4", activations="int8", **parts)
    assert_near(context.gemm(x=x, weight=weight, y=torch.empty(3, 21)), rounded_to_int8(x, 32), w)


@pytest.mark.parametrize("shape", [(0, 4, 32), (2, 0, 32), (2, 4, 0)])
@pytest.mark.parametrize("recipe", ["rowwise", "groupwise", "int4"])
def test_empty_operands(context, recipe, shape):
    m, n, k = shape
    q, bias = weights.quantize(torch.ones(n, k), recipe), torch.randn(n)
    context.quantize(recipe=recipe, x=torch.ones(n, k), codes=q.codes, scales=q.scale)
    weight = context.pack(recipe, q.codes, q.scale, bias=bias)
    y = context.gemm(x=torch.zeros(m, k), weight=weight, y=torch.empty(m, n))
    assert_same(y, bias.expand(m, n))


@pytest.mark.in_turn
@pytest.mark.parametrize("recipe", FOR_EXPERTS)
def test_fused_moe_gives_pythons_bits(context, recipe):
    def both(*shape):
        _, parts, each = quantized(recipe, *shape)
        python = parts["codes"] if each is None else ExpertWeights.from_quantized(each)
        return context.pack(recipe, **parts), python.to(parts["codes"].device)

    (gate, up, gate_up), down = [both(3, n, 64) for n in (32, 32, 64)], both(3, 64, 32)
    x, ids, shares = torch.randn(5, 64).to(BF16), torch.randint(3, (5, 2)), torch.rand(5, 2)
    usual = {"x": x, "down": down[0], "topk_ids": ids, "topk_weights": shares}
    y = context.fused_moe(gate_up=gate_up[0], y=torch.empty_like(x), **usual)
    assert_same(y, genai_ops.fused_moe(x, gate_up[1], down[1], ids, shares))
    options = {
        "activation": "swiglu",
        "weights_first": True,
        "expert_mask": torch.tensor([1, 0, 1]),
    }
    y = laid_out(torch.empty_like(x), "padded rows")
    context.fused_moe(gate=gate[0], up=up[0], y=y, **usual, **options)
    assert_same(y, genai_ops.fused_moe(x, (gate[1], up[1]), down[1], ids, shares, **options))


def tables_of(module):
    pairs = zip(module.embedding_specs, module.split_embedding_weights(False), strict=True)
    return [
        {"rows": rows.contiguous(), "format": spec.type.as_int(), "dim": spec.dim}
        for spec, (rows, _) in pairs
    ]


@pytest.mark.parametrize("pooling", PoolingMode)
def test_tbe_gives_pythons_bits(context, pooling):
    tables = [(9, 24, kind) for kind in SparseType if kind.name in ENUMS_OF_ROWS]
    module = exact_module(*tables, pooling_mode=pooling, output_dtype=SparseType.FP32)
    indices, offsets = random_inputs(module, 3, 4)
    shares = None if pooling is PoolingMode.NONE else powers_of_two(len(indices)).half()
    expected = module(indices, offsets, shares)
    given = {"indices": indices, "offsets": offsets, "per_sample_weights": shares}
    y = context.tbe(tables_of(module), y=torch.empty_like(expected), pooling=int(pooling), **given)
    assert_same(y, expected)


def test_the_enums_have_fbgemms_numbers():
    assert {name: SparseType[name].as_int() for name in ENUMS_OF_ROWS} == ENUMS_OF_ROWS
    assert [ENUMS[f"POOL_{mode.name}"] for mode in PoolingMode] == list(map(int, PoolingMode))
    assert library.genai_ops_version().decode() == genai_ops.__version__


def test_tbe_remaps_and_checks_indices(context):
    rows, count = torch.arange(12.0).view(3, 4), torch.empty(1, dtype=torch.int64)
    table = {"rows": rows.view(torch.uint8), "dim": 4, "remapping": torch.tensor([2, -1])}
    indices = torch.tensor([1, 0, 5])
    given = {"indices": indices, "offsets": torch.tensor([0, 3]), "y": torch.empty(1, 4)}
    with pytest.raises(Failure, match=r"indices\[2\] is 5, in bag 0 of feature 0 .* below 2"):
        context.tbe([table], **given)
    y = context.tbe([table], bounds_check=ENUMS["BOUNDS_WARNING"], fault_count=count, **given)
    assert (y.tolist(), indices.tolist(), count.item()) == ([[16, 18, 20, 22]], [1, 0, 0], 1)
    assert len(context.warnings) == context.is_cpu


def test_bad_group_sizes_are_an_error_or_are_clamped(context):
    weight = context.pack("rowwise", **quantized("rowwise", 2, 8, 32)[1])
    given = {"x": torch.ones(3, 32), "y": torch.empty(3, 8), "group_sizes": torch.tensor([2, 2])}
    with pytest.raises(Failure, match=r"group_sizes\[1\] is 2, but x \[3, 32\] has only 1 rows"):
        context.gemm(weight=weight, launch={"debug": not context.is_cpu}, **given)
    if not context.is_cpu:
        context.gemm(weight=weight, **given)
    assert [context.counts_were_clamped() for _ in range(2)] == [not context.is_cpu, False]


def test_a_buffer_that_is_too_small_is_told_its_size(context):
    parts, x, y = quantized("tensorwise", 8, 32)[1], torch.ones(300, 32), torch.empty(300, 8)
    weight, spare = context.pack("tensorwise", **parts), torch.empty(64, dtype=torch.uint8)
    without_data = {"x": described(x, data=None), "y": described(y, data=None)}
    needed = context.workspace_needed("gemm", struct("gemm_args", weight=weight, **without_data))
    assert needed > 300 * 32
    text = f"TOO_SMALL genai_ops_gemm: launch.workspace has 64 bytes, but this call needs {needed} "
    launch = {"workspace": spare.data_ptr(), "workspace_bytes": 64}
    with pytest.raises(Failure, match=text):
        context.gemm(x=x, weight=weight, y=y, launch=launch)
    with pytest.raises(Failure, match=f"storage has 64 bytes.* needs {len(weight.storage) - 1} "):
        context.pack("tensorwise", storage=spare.data_ptr(), storage_bytes=64, **parts)


def test_only_a_cpu_brings_its_own_buffers(context):
    (w, parts, _), x = quantized("tensorwise", 8, 32), torch.ones(3, 32)

    def without_buffers(weight):
        return context.gemm(x=x, weight=weight, y=torch.empty(3, 8), launch={"workspace": None})

    if context.is_cpu:
        assert_near(
            without_buffers(context.pack("tensorwise", storage_bytes=0, **parts)), x.double(), w
        )
        return
    with pytest.raises(Failure, match="storage is NULL, but this call needs"):
        context.pack("tensorwise", storage_bytes=0, **parts)
    with pytest.raises(Failure, match=r"launch\.workspace is NULL, but this call needs"):
        without_buffers(context.pack("tensorwise", **parts))


def test_a_weight_is_for_its_own_back_end(context):
    with torch.device("cpu"):
        weight = Context("cpu").pack("bf16", torch.ones(2, 8, dtype=BF16))
    given = {"x": torch.ones(8), "weight": weight, "y": torch.empty(2)}
    if context.is_cpu:
        assert context.gemm(**given).tolist() == [8, 8]
    else:
        with pytest.raises(Failure, match="weight was packed for another back end or device"):
            context.gemm(**given)


def test_threads_share_a_context_and_keep_their_own_errors():
    context, (w, parts, _) = Context("cpu"), quantized("int4", 64, 256)
    weight = context.pack("int4", **parts)

    def multiply(k):
        x = torch.full((2, k), k / 256)
        try:
            assert_near(context.gemm(x=x, weight=weight, y=torch.empty(2, 64)), x.double(), w)
        except Failure as error:
            return f"[2, {k}]" in str(error)
        return k == 256

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(multiply, [256, 3, 256, 5] * 25))


def usual_arguments(context, function):
    x, ids = torch.ones(2, 32), torch.zeros(2, 1, dtype=torch.int32)
    codes, scales = torch.zeros(2, 32, dtype=E4M3), torch.ones(2)
    experts = context.pack("bf16", torch.ones(1, 32, 32, dtype=BF16))
    return {
        "quantize": {"recipe": "rowwise", "x": x, "codes": codes, "scales": scales},
        "pack": {"recipe": "rowwise", "codes": codes, "scales": scales},
        "gemm": {"x": x, "weight": context.pack("rowwise", codes, scales), "y": torch.ones(2, 2)},
        "fused_moe": {"x": x, "y": x + 1, "gate_up": experts, "down": experts, "topk_ids": ids}
        | {"topk_weights": torch.ones(2, 1)},
        "tbe": {"tables": [{"rows": torch.zeros(2, 16, dtype=torch.uint8), "dim": 4}]}
        | {"indices": torch.tensor([1]), "offsets": torch.tensor([0, 1]), "y": torch.ones(1, 4)},
    }[function]


X, BYTES = torch.ones(2, 32), torch.zeros(2, 16, dtype=torch.uint8)
INT4 = {"recipe": "int4", "codes": BYTES, "scales": torch.ones(2, 1, dtype=BF16)}
BAD_CALLS = [
    ("gemm", {"x": None}, "x is NULL, but is required"),
    ("gemm", {"weight": Weight(None)}, "weight is NULL"),
    ("gemm", {"struct_size": 8}, "args.struct_size is 8, but must be its sizeof, 48"),
    ("gemm", {"struct_size": 56}, "the header may be newer than the library"),
    ("gemm", {"x": described(X, struct_size=0)}, "x.struct_size is 0"),
    ("gemm", {"x": described(X, dtype=0)}, "BAD_DTYPE .*x.dtype is 0, which is no genai_ops_dtype"),
    ("gemm", {"x": described(X, dims=5)}, "x.dims is 5, but must be from 0 to 4"),
    ("gemm", {"x": described(X, dims=0)}, r"x has shape \[\], but must be \[..., K\]"),
    ("gemm", {"x": described(X, shape=(-2, 32))}, "none may be negative"),
    ("gemm", {"x": described(X, strides=(32, -1))}, "none may be negative"),
    ("gemm", {"x": described(X, shape=(2**62, 32))}, r"would take over 2\^47 bytes"),
    ("gemm", {"x": described(X, shape=(0, 2**62))}, r"would take over 2\^47 bytes"),
    ("gemm", {"x": described(X, strides=(2**62, 1))}, r"span over 2\^47 bytes"),
    ("gemm", {"x": described(X, data=None)}, r"x \[2, 32\] has no data"),
    ("gemm", {"x": described(X, data=X.data_ptr() + 1)}, "x starts at an address that is not"),
    ("gemm", {"x": X.int()}, "BAD_DTYPE .*x has dtype GENAI_OPS_INT32, but must be GENAI_OPS_BF"),
    ("gemm", {"x": X[:, :8]}, r"x has shape \[2, 8\], but weight needs \[..., 32\]"),
    ("gemm", {"y": torch.ones(2, 3)}, r"y has shape \[2, 3\], but must be \[2, 2\]"),
    ("gemm", {"y": torch.ones(2).expand(2, 2)}, "y is written, but its elements share memory"),
    ("gemm", {"x": X, "y": X[:, :2]}, "y is written, but overlaps x"),
    ("gemm", {"x_scales": torch.ones(2)}, "since x_scales is given"),
    ("gemm", {"x": X.to(E4M3), "x_scales": torch.ones(3)}, "x_scales has 3 values"),
    ("gemm", {"group_sizes": torch.tensor([2])}, "group_sizes is given, but weight is"),
    ("gemm", {"launch": {"threads": -1}}, "launch.threads is -1"),
    ("gemm", {"x": X, "launch": {"workspace": X.data_ptr(), "workspace_bytes": 4}}, "x overlaps"),
    ("quantize", {"recipe": None}, "recipe is NULL"),
    ("quantize", {"recipe": "fp8"}, "recipe is 'fp8', but must be one of rowwise, weight-only"),
    (
        "quantize",
        {"codes": X[:, :16].to(E4M3)},
        r"codes has shape \[2, 16\], but must be \[2, 32\]",
    ),
    ("quantize", {"scales": torch.ones(3)}, r"scales has shape \[3\], but must be \[2, 1\]"),
    ("quantize", {"global_scale": torch.ones(1)}, "the rowwise recipe has none"),
    ("quantize", {"recipe": "tensorwise", "x": X[None]}, r"must be \[N, K\], since"),
    ("quantize", INT4 | {"is_input": 1}, "does not quantize its inputs"),
    ("quantize", INT4 | {"scales": torch.ones(2, 4, dtype=BF16)}, "a group has 8 elements"),
    (
        "pack",
        {"codes": X},
        "codes has dtype GENAI_OPS_FLOAT32, but must be GENAI_OPS_FLOAT8_E4M3FN",
    ),
    ("pack", {"scales": None}, "scales is NULL"),
    (
        "pack",
        {"scales": torch.ones(3)},
        r"scales has shape \[3\], but codes \[2, 32\] needs \[2, 1",
    ),
    ("pack", {"bias": torch.ones(3)}, r"bias has shape \[3\]"),
    ("pack", {"zero_points": BYTES}, "zero_points is given, but the rowwise recipe has none"),
    ("pack", {"activations": "int8"}, "with the rowwise recipe it must be NULL"),
    ("pack", INT4 | {"scales": torch.ones(2, 3)}, "its last size must cut K, 32, into blocks"),
    ("pack", INT4 | {"storage": BYTES.data_ptr(), "storage_bytes": 9999}, "overlaps storage"),
    ("fused_moe", {"down": Weight(None)}, "down is NULL"),
    ("fused_moe", {"y": X.half()}, "y has dtype GENAI_OPS_FLOAT16, but must be .*, as x is"),
    ("fused_moe", {"y": torch.ones(3, 32)}, r"y has shape \[3, 32\], but must be \[2, 32\]"),
    ("fused_moe", {"topk_ids": torch.ones(2, 1).int()}, r"topk_ids\[0, 0\] is 1, but there are 1"),
    ("fused_moe", {"activation": "tanh"}, "activation is 'tanh', but must be one of silu"),
    ("fused_moe", {"alpha": 2.0}, "only the activation 'swiglu' has one"),
    ("tbe", {"table_count": 0}, "table_count is 0"),
    ("tbe", {"pooling": 3}, "pooling is 3, but must be from 0 to 2"),
    (
        "tbe",
        {"tables": [{"rows": BYTES, "dim": 5}]},
        r"tables\[0\].rows .* need \[rows, 20 or more",
    ),
    ("tbe", {"tables": [{"rows": BYTES, "dim": 4, "format": 7}]}, r"tables\[0\].format is 7"),
    ("tbe", {"tables": [{"rows": BYTES, "dim": 3, "format": 3}]}, "a row must be whole bytes"),
    ("tbe", {"offsets": torch.tensor([0, 2])}, r"offsets\[1\] is 2"),
    ("tbe", {"y": torch.ones(2, 4)}, r"y has shape \[2, 4\], but must be \[1, 4\]"),
]


@pytest.mark.parametrize(("function", "changes", "text"), BAD_CALLS)
def test_a_bad_argument_is_named(function, changes, text):
    context = Context("cpu")
    with pytest.raises(Failure, match=text) as caught:
        getattr(context, function)(**usual_arguments(context, function) | changes)
    status, caller, _ = str(caught.value).split(" ", 2)
    assert status in ("BAD_ARGUMENT", "BAD_DTYPE")
    assert caller in (f"genai_ops_{function}:", "genai_ops_packed_bytes:")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"backend": "../libcpu_ops"}, "but this installation has only .*cpu"),
        ({"device": 1}, "options.device is 1, but must be from 0 to 0"),
    ],
)
def test_a_context_that_cannot_be_made(options, text):
    context, given = ctypes.c_void_p(1), struct("context_options", **options)
    assert library.genai_ops_create_context(ctypes.byref(given), ctypes.byref(context))
    assert context.value is None
    assert re.search(text, library.genai_ops_last_error().decode())
