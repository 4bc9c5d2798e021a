"""The INT4 GEMM ops give the reference's results, for any shape, group size and layout."""

import pytest
import torch

import genai_ops
from genai_ops import reference
from low_bit import INT4_OPS, int4_operands
from support import BF16, FLOATS, FP8, LAYOUTS, assert_same, check_op, integers, name_of

pytestmark = pytest.mark.kernels("gemm")

# (M, N, K, group). A few rows and many take different kernels; whole tiles are preshuffled.
SHAPES = [
    *((m, 16, 32, 16) for m in (1, 65)),
    (2, 1, 16, 16),
    (3, 35, 48, 48),
    (4, 48, 96, 32),
    (5, 32, 48, 16),
    (9, 13, 96, 96),
    (17, 33, 256, 128),
    (33, 16, 192, 64),
    (70, 19, 96, 48),
    (1, 32, 1088, 64),
    (3, 17, 576, 576),
    (66, 32, 640, 160),
    (130, 80, 128, 128),
]
EMPTY = [(0, 16, 32, 16), (3, 0, 32, 16), (3, 16, 0, 16), (70, 5, 0, 16)]


@pytest.mark.parametrize("shape", [*SHAPES, *EMPTY], ids=name_of)
@pytest.mark.in_turn
def test_shapes(backend, shape):
    for op in INT4_OPS:
        check_op(op, *int4_operands(op, *shape), stored=["guarded"])


@pytest.mark.parametrize("group", [2, 6, 8, 24, 40, 120])
@pytest.mark.parametrize("m", [2, 65])
@pytest.mark.in_turn
def test_a_group_of_any_even_size(backend, m, group):
    for op in ("bf16i4bf16_rowwise", "f8i4bf16_rowwise"):
        check_op(op, *int4_operands(op, m, 7, 120, group), stored=["guarded"])
    op = "bf16i4bf16_rowwise_batched"
    check_op(op, *int4_operands(op, m, 7, 120, group, (2,)), stored=["padded rows"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [3, 65])
@pytest.mark.in_turn
def test_layouts(backend, m, layout):
    for op in INT4_OPS:
        check_op(op, *int4_operands(op, m, 32, 128, 32), stored=[layout])


@pytest.mark.parametrize("m", [1, 65])
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.in_turn
def test_the_types_of_scales_and_zeros(backend, dtype, m):
    x, w, scale, zero = int4_operands("bf16i4bf16_rowwise", m, 20, 128, 64, dtype=dtype)
    for zeros in (zero, zero.float()):
        check_op("bf16i4bf16_rowwise", x, w.view(torch.uint8), scale, zeros)


@pytest.mark.parametrize("dtype", FP8, ids=name_of)
@pytest.mark.in_turn
def test_any_fp8_input_with_leading_sizes(backend, dtype):
    _, w, x_scale, *rest = int4_operands("f8i4bf16_rowwise", 6, 5, 32, 16)
    y = check_op("f8i4bf16_rowwise", integers(2, 3, 32, dtype=dtype), w, x_scale, *rest)
    assert y.shape == (2, 3, 5)


@pytest.mark.parametrize(
    "shape", [(3, 2, 16, 64), (2, 65, 21, 96), (1, 4, 32, 32), (0, 2, 16, 32)], ids=name_of
)
@pytest.mark.parametrize("op", ["bf16i4bf16_rowwise_batched", "bf16i4bf16_shuffled_batched"])
@pytest.mark.in_turn
def test_batched_with_either_shape_of_scales(backend, op, shape):
    x, w, scale, zero = int4_operands(op, *shape[1:], 32, shape[:1])
    y = check_op(op, x, w, scale, zero, stored=["padded rows", "guarded", "transposed"])
    assert_same(check_op(op, x, w, scale.flatten(0, 1), zero.flatten(0, 1)), y)


@pytest.mark.parametrize(
    ("sizes", "spare_rows", "n"),
    [((1, 0, 3), 0, 16), ((0, 66, 2, 0), 3, 32), ((4, 9), 1, 21), ((0, 0), 2, 16), ((), 2, 16)],
    ids=name_of,
)
@pytest.mark.parametrize("op", ["bf16i4bf16_shuffled_grouped", "f8i4bf16_shuffled_grouped"])
@pytest.mark.in_turn
def test_grouped(backend, op, sizes, spare_rows, n):
    operands = int4_operands(op, sum(sizes) + spare_rows, n, 96, 32, (len(sizes),))
    m_sizes = torch.tensor(sizes, dtype=torch.int32 if spare_rows % 2 else torch.int64)
    y = check_op(op, *operands, m_sizes, stored=["guarded"])
    assert not y[sum(sizes) :].any()


@pytest.mark.parametrize("m", [2, 65])
@pytest.mark.in_turn
def test_real_values_are_within_a_rounding_of_each_weight(backend, m):
    x, w = torch.randn(m, 256).to(BF16), torch.randn(32, 256)
    codes, scale, zero = genai_ops.int4_row_quantize_zp(w, 64)
    y = genai_ops.bf16i4bf16_rowwise(x, genai_ops.pack_int4(codes), scale, zero)
    scale, zero = (each.T.double().repeat_interleave(64, 1) for each in (scale, zero))
    exact = x.double() @ (codes * scale + zero).T
    rounding = 2.0**-8 * (x.double().abs() @ (codes * scale + zero).abs().T)
    summing = 260 * 2.0**-24 * (x.double().abs() @ ((codes * scale).abs() + zero.abs()).T)
    assert ((y - exact).abs() <= (rounding + summing) * (1 + 2.0**-8) + 2.0**-8 * exact.abs()).all()


@pytest.mark.best_cpu_only
@pytest.mark.parametrize(("n", "k"), [(32, 64), (16, 48), (20, 64)])
def test_preshuffling_keeps_the_product(backend, n, k):
    x, w, scale, zero = int4_operands("bf16i4bf16_rowwise", 3, n, k, 16)
    expected = reference.bf16i4bf16_rowwise(x, w, scale, zero)
    assert_same(
        genai_ops.bf16i4bf16_shuffled(x, *genai_ops.preshuffle_i4(w, scale), zero), expected
    )
    shuffled, table = genai_ops.preshuffle_i4(w, scale.to(FP8[0]))
    y = genai_ops.f8i4bf16_shuffled(x.to(FP8[0]), shuffled, torch.ones(3), torch.ones(n), table)
    assert_same(y, reference.bf16i4bf16_rowwise(x, w, scale, 0 * zero))
