"""Kinds of fault that users of other kernel libraries have reported, each on a small input."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

import genai_ops
from genai_ops import reference
from support import E4M3, FP8, assert_same, guarded, integers, name_of, rowwise_operands, scales

BF16 = torch.bfloat16


def through_every_gemm(x, w, bias=None, place=lambda tensor: tensor):
    """x . wT + bias from each GEMM op, with scales of 1."""
    x_scale, w_scale = place(torch.ones(x.shape[:-1])), place(torch.ones(w.shape[0]))
    xq, wq, x, w = (place(t) for t in (x.to(E4M3), w.to(E4M3), x.to(BF16), w.to(BF16)))
    bias = None if bias is None else place(bias)
    output = place(torch.full((*x.shape[:-1], w.shape[0]), torch.nan, dtype=BF16))
    genai_ops.f8f8bf16_rowwise_out(xq, wq, x_scale, w_scale, output, bias)
    return [
        output,
        genai_ops.f8f8bf16_rowwise(xq, wq, x_scale, w_scale, bias),
        genai_ops.f8f8f16_rowwise(xq, wq, x_scale, w_scale, bias),
        genai_ops.bf16f8bf16_rowwise(x, wq, w_scale, bias),
        genai_ops.bf16bf16bf16(x, w, bias),
    ]


def test_odd_shapes(backend):
    for y in through_every_gemm(torch.ones(3, 33), torch.ones(7, 33)):
        assert y.tolist() == [[33] * 7] * 3


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("shape", [(257, 7, 33), (3, 257, 129), (1, 1, 1)], ids=name_of)
def test_nothing_is_read_or_written_past_a_tensor(backend, shape, at_end):
    m, n, k = shape
    x, w, bias = torch.ones(m, k), torch.ones(n, k), torch.ones(n, dtype=BF16)
    for y in through_every_gemm(x, w, bias, lambda tensor: guarded(tensor, at_end)):
        assert y.tolist() == [[k + 1] * n] * m


def test_leading_dimensions(backend):
    for y in through_every_gemm(torch.ones(2, 3, 64), torch.ones(16, 64)):
        assert y.tolist() == [[[64] * 16] * 3] * 2


def test_leading_dimensions_under_fake_tensors():
    with FakeTensorMode():
        results = through_every_gemm(torch.ones(2, 3, 64), torch.ones(16, 64))
    assert [y.shape for y in results] == [(2, 3, 16)] * 5


@pytest.mark.parametrize(("m", "n"), [(0, 4), (4, 0), (0, 0)])
def test_no_rows_or_columns(backend, m, n):
    for y in through_every_gemm(torch.ones(m, 8), torch.ones(n, 8), torch.ones(n)):
        assert y.shape == (m, n)


@pytest.mark.parametrize("m", [2, 40])
def test_no_depth_gives_the_bias_or_zeros(backend, m):
    through_every_gemm(torch.ones(m, 8), torch.ones(3, 8))  # Leaves sums in the scratch space.
    for y in through_every_gemm(torch.ones(m, 0), torch.ones(3, 0), torch.tensor([1.0, 2, 3])):
        assert y.tolist() == [[1, 2, 3]] * m
    for y in through_every_gemm(torch.ones(m, 0), torch.ones(3, 0)):
        assert y.tolist() == [[0, 0, 0]] * m


@pytest.mark.parametrize("m", [2, 40])
def test_nan_from_an_earlier_call_does_not_linger(backend, m):
    through_every_gemm(torch.full((64, 640), torch.nan), torch.full((64, 640), torch.nan))
    for y in through_every_gemm(torch.ones(m, 33), torch.ones(7, 33)):
        assert (y == 33).all()


@pytest.mark.parametrize("m", [1, 33])
def test_no_drift_between_runs(backend, m):
    xq, x_scale = genai_ops.quantize_fp8_row(torch.randn(m, 600))
    wq, w_scale = genai_ops.quantize_fp8_row(torch.randn(130, 600))
    first = genai_ops.f8f8f16_rowwise(xq, wq, x_scale, w_scale)
    for _ in range(20):
        assert_same(genai_ops.f8f8f16_rowwise(xq, wq, x_scale, w_scale), first)


def test_calls_from_several_threads(backend):
    problems = [rowwise_operands(m, 200, 400) for m in (1, 40, 3, 17) * 3]

    def solve(operands):
        with genai_ops.use_backend(backend):
            return genai_ops.f8f8bf16_rowwise(*operands)

    with ThreadPoolExecutor(4) as pool:
        for y, operands in zip(pool.map(solve, problems), problems, strict=True):
            assert_same(y, reference.f8f8bf16_rowwise(*operands))


@pytest.mark.parametrize("dtype", FP8, ids=name_of)
def test_a_row_of_zeros(backend, dtype):
    q, scale = genai_ops.quantize_fp8_per_row(torch.zeros(2, 70), output_dtype=dtype)
    assert not q.view(torch.uint8).any()
    assert scale.tolist() == pytest.approx([1 / (512 * torch.finfo(dtype).max)] * 2)


def test_overflow_saturates(backend):
    x = torch.tensor([500.0, -1000.0, torch.inf])
    q, scale = genai_ops.quantize_fp8_row(x, scale_ub=torch.tensor([448.0]))
    assert (q.float().tolist(), scale.item()) == ([448, -448, 448], 1)


@pytest.mark.parametrize("m", [3, 17])
def test_offsets_past_32_bits(backend, m):
    """Rows lie up to 4 GiB apart, in memory that is otherwise never touched."""

    def spread(tensor):
        stride = 2**32 // tensor.element_size() // (len(tensor) - 1) + 1
        return torch.empty_strided(tensor.shape, (stride, 1), dtype=tensor.dtype).copy_(tensor)

    operands = rowwise_operands(m, 6, 100)
    output = spread(torch.zeros(m, 6, dtype=BF16))
    genai_ops.f8f8bf16_rowwise_out(*map(spread, operands[:2]), *operands[2:], output)
    assert_same(output, reference.f8f8bf16_rowwise(*operands))
    assert_same(genai_ops.quantize_fp8_row(output)[0], reference.quantize_fp8_row(output)[0])


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    rows, k = 2**19 + 3, 4096
    w = torch.zeros(rows, k, dtype=BF16)
    w[-5:] = integers(5, k, dtype=BF16)
    w[-5:, -1] = 448
    wq, w_scale = genai_ops.quantize_fp8_row(w)
    assert_same(genai_ops.dequantize_fp8_row(wq, w_scale)[-5:], w[-5:])
    del w
    for m in (1, 12):
        xq, x_scale = integers(m, k), scales(m)
        y = genai_ops.f8f8bf16_rowwise(xq, wq, x_scale, w_scale)
        assert_same(y[:, -5:], reference.f8f8bf16_rowwise(xq, wq[-5:], x_scale, w_scale[-5:]))
        assert not y[:, :-5].any()
    y = genai_ops.f8f8bf16_rowwise(wq, xq, w_scale, x_scale)
    assert_same(y[-5:], reference.f8f8bf16_rowwise(wq[-5:], xq, w_scale[-5:], x_scale))
