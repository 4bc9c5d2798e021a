"""The MXFP4, MXFP8 and NVFP4 quantizers give the reference's bytes on every back end."""

import pytest
import torch

import genai_ops
from genai_ops import RoundingMode, reference
from genai_ops.ops import storage_types
from genai_ops.ops.codes import scale_values
from low_bit import hard_blocks, random_bytes
from support import E4M3, FLOATS, LAYOUTS, assert_same, check_op, name_of

pytestmark = pytest.mark.kernels("quantize")


def check_each(x, **options):
    check_op("triton_quantize_mx4", x, **options)
    check_op("triton_quantize_nvfp4", x, torch.tensor(3.3), **options)
    check_op("to_mxfp8", x, **options)


@pytest.mark.parametrize(
    "shape", [(32,), (2, 3, 96), (130, 160), (3, 1056), (0, 32), (3, 0)], ids=name_of
)
@pytest.mark.in_turn
def test_shapes(backend, shape):
    for dtype in FLOATS:
        check_each(torch.randn(shape).to(dtype), stored=["guarded"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.in_turn
def test_layouts(backend, layout):
    check_each(torch.randn(5, 64).bfloat16(), stored=[layout])


@pytest.mark.parametrize("mode", RoundingMode, ids=lambda mode: mode.name)
def test_every_rounding_mode_at_the_edges(backend, mode):
    for group_size in (32, 16):
        check_op("triton_quantize_mx4_unpack", hard_blocks(), group_size, 2, 1, mode, seed=7)


def test_mxfp8_and_nvfp4_at_the_edges(backend):
    x = hard_blocks()
    for block_size in (16, 32):
        check_op("to_mxfp8", x, block_size)
    for g in (None, torch.tensor([0.37]), torch.tensor(2.0**100)):
        for use_e8m0_scale in (False, True):
            check_op("triton_quantize_nvfp4", x, g, use_e8m0_scale)


def test_what_is_not_finite_gives_a_nan_scale(backend):
    x = torch.ones(3, 32)
    x[0, 3], x[1, 4] = torch.nan, -torch.inf
    results = (
        genai_ops.dequantize_mx4(*genai_ops.triton_quantize_mx4(x)),
        genai_ops.dequantize_nvfp4(*genai_ops.triton_quantize_nvfp4(x, None), None),
        scale_values(genai_ops.to_mxfp8(x)[0]),
    )
    for values in results:
        assert values[:, 0].isnan().tolist() == [True, True, False]


@pytest.mark.best_cpu_only
def test_stochastic_rounding_follows_its_seed_and_has_no_bias(backend):
    x = torch.full((64, 32), 1.2)
    x[:, 0] = 4

    def codes(**options):
        return genai_ops.triton_quantize_mx4_unpack(x, stochastic_casting=True, **options)[0]

    assert torch.equal(codes(seed=-1), codes(seed=2**64 - 1))
    assert not torch.equal(codes(seed=1), codes(seed=2))
    assert not torch.equal(codes(), codes())
    check_op("triton_quantize_mx4", x, rounding_mode=RoundingMode.stochastic)
    values = genai_ops.fp4_to_float(codes(seed=1))[:, 1:]
    # Each is 1.5 two times in five, and otherwise 1. This allows four standard errors.
    assert abs(values.mean() - 1.2) < 4 * 0.5 * (0.4 * 0.6 / values.numel()) ** 0.5


@pytest.mark.parametrize(
    ("sizes", "rows", "k"),
    [((1, 0, 3), 4, 96), ((0, 129, 2, 0), 134, 32), ((128, 1), 129, 160), ((0, 0), 0, 32)],
    ids=name_of,
)
@pytest.mark.in_turn
def test_stacked(backend, sizes, rows, k):
    x, m_sizes = torch.randn(rows, k).bfloat16(), torch.tensor(sizes)
    for options in ((), (16, RoundingMode.stochastic)):
        check_op("quantize_mx4_stacked", m_sizes, x, *options, stored=["guarded"])
    g, _ = check_op("calculate_group_max", x, m_sizes.int())
    check_op("nvfp4_quantize_stacked", m_sizes.int(), x, g, stored=["guarded"])


def test_global_scales():
    x = torch.tensor([[1.0, -4], [0, 0], [1e-38, 0], [2, 2], [torch.nan, 1], [9, 9]])
    g, groups = check_op("calculate_group_max", x, torch.tensor([1, 0, 1, 1, 2]))
    assert g[:4].tolist() == [672, torch.finfo(torch.float32).max, 1, 2.0**100]
    assert g[4].isnan()
    assert groups.tolist() == [0, 2, 3, 4, 4, 5]
    found = [check_op("global_scale_nvfp4", part).item() for part in (x[:2], x[1], x[2], x[:0])]
    assert found == [672, 1, 2.0**100, 1]


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (130, 9), (2, 5, 3), (0, 3)], ids=name_of)
@pytest.mark.parametrize("dtype", [storage_types.E8M0, E4M3, torch.float32], ids=name_of)
def test_blocking_and_back(shape, dtype):
    x = random_bytes(*shape, dtype=dtype) if dtype.itemsize == 1 else torch.rand(shape)
    assert_same(check_op("from_blocked", check_op("to_blocked", x), shape), x)


@pytest.mark.parametrize("shape", [(48,), (2, 3, 32), (128, 64), (0, 16), (2, 0)], ids=name_of)
def test_dequantizing(shape):
    q, rows = random_bytes(*shape), torch.Size(shape[:-1]).numel()
    check_op("fp4_to_float", q, stored=["every other"])
    plain = random_bytes(rows, shape[-1] // 16)
    expected = check_op("dequantize_mx4", q, reference.to_blocked(plain))
    assert_same(check_op("dequantize_mx4", q, plain.view(*shape[:-1], plain.shape[1])), expected)
    scale = reference.to_blocked(random_bytes(rows, shape[-1] // 8, dtype=E4M3))
    for g in (None, torch.tensor([0.3])):
        check_op("dequantize_nvfp4", q.view(storage_types.FP4_PAIRS), scale, g)


def test_powers_of_two_stay_in_e4m3fns_range():
    x = torch.tensor([[6.0], [3], [2**-30]]).expand(3, 16)
    g = genai_ops.global_scale_nvfp4(x)
    q, scale = genai_ops.triton_quantize_nvfp4(x, g, use_e8m0_scale=True)
    assert genai_ops.from_blocked(scale, (3, 1)).float().tolist() == [[448], [256], [2**-9]]
    assert genai_ops.fp4_to_float(q)[:, 0].tolist() == [6, 6, 0]
