"""Arguments that MSLK's ops take, beyond the plain forms."""

import pytest
import torch

import genai_ops
from support import BF16, assert_same, check_op, integers, scales

F16 = torch.float16


def fine(*shape):
    """All of fp16's 11 bits, which bf16 would round. Their sums with `signs` are exact."""
    return (torch.randint(-2047, 2048, shape) / 2048).to(F16)


def signs(*shape):
    return torch.randint(-1, 2, shape).to(F16)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 7, 33), (40, 24, 200)])
@pytest.mark.parametrize(("make_x", "make_w"), [(fine, signs), (signs, fine)])
def test_fp16_operands_give_an_fp16_product(backend, m, n, k, make_x, make_w):
    x, w, sizes = make_x(m + 2, k), make_w(3, n, k), torch.tensor([1, 0, m])
    y = check_op("bf16bf16bf16_grouped_stacked", x, w, sizes, stored=["guarded"])
    assert_same(y[1:-1], (x[1:-1].double() @ w[2].double().T).to(F16))
    check_op("bf16bf16bf16", x, w[0], signs(n), stored=["padded rows"])
    check_op("bf16bf16bf16_grouped_dynamic", x.expand(3, -1, -1), w, sizes)
    for op in ("bf16bf16bf16_grouped", "bf16bf16bf16_grouped_cat"):
        check_op(op, [x, x[:1]], [w[0], w[1]])


def test_fp16_and_bf16_do_not_mix():
    x, w = torch.ones(2, 8, dtype=F16), torch.ones(1, 4, 8, dtype=F16)
    with pytest.raises(TypeError, match=r"W has dtype torch\.bfloat16, but must be torch\.float16"):
        genai_ops.bf16bf16bf16_grouped_stacked(x, w.to(BF16), torch.tensor([2]))
    with pytest.raises(TypeError, match=r"out has dtype torch\.bfloat16"):
        genai_ops.bf16bf16bf16_grouped_stacked(x, w, torch.tensor([2]), torch.ones(8, dtype=BF16))
    assert genai_ops.bf16bf16bf16(x.to("meta"), w[0].to("meta")).dtype == F16


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_flat_out_is_filled(backend, dtype):
    x, w, sizes = (
        integers(5, 16, dtype=dtype),
        integers(2, 8, 16, dtype=dtype),
        torch.tensor([2, 3]),
    )
    out = torch.full((40,), torch.nan, dtype=dtype)
    y = genai_ops.bf16bf16bf16_grouped_stacked(x, w, sizes, out)
    assert_same(y, genai_ops.reference.bf16bf16bf16_grouped_stacked(x, w, sizes))
    assert_same(out, y.flatten())
    with pytest.raises(ValueError, match=r"out has shape \[39\]"):
        genai_ops.bf16bf16bf16_grouped_stacked(x, w, sizes, out[1:])


def test_a_tensor_of_tiny_values_keeps_fp8s_precision(backend):
    x = (torch.rand(5, 70) + 1) * 4e-9
    q, scale = check_op("quantize_fp8_tensor", x)
    assert ((q.float() * scale - x).abs() <= x / 16).all()


@pytest.mark.parametrize("shape", [(3, 1, 8), (3, 8), (24,), (1, 1, 8), (1, 8), (8,)])
def test_a_batched_bias_in_any_shape_that_callers_give(backend, shape):
    x, w, bias = integers(3, 5, 16), integers(3, 8, 16), integers(*shape, dtype=torch.float32)
    ones = torch.ones(3, 5), torch.ones(3, 8)
    y = check_op("f8f8bf16_rowwise_batched", x, w, *ones, bias, stored=["every other"])
    assert_same(y, (x.float() @ w.float().mT + bias.view(-1, 1, 8)).to(BF16))


def test_a_bias_of_one_row_and_one_that_is_for_rows(backend):
    operands = integers(8, 16), integers(8, 16), scales(8), scales(8)
    check_op("f8f8bf16_rowwise", *operands, torch.randn(1, 8))
    for shape in ((8, 1), (8, 8)):
        with pytest.raises(ValueError, match="bias has shape"):
            genai_ops.f8f8bf16_rowwise(*operands, torch.randn(shape))


@pytest.mark.filterwarnings("ignore:.*split_k is not used")
@pytest.mark.parametrize(
    ("m", "k", "split_k"), [(3, 1000, 4), (40, 256, 2), (5, 130, 99), (2, 7, 3)]
)
def test_split_k_changes_no_bit(backend, m, k, split_k):
    x, w = (torch.randint(-128, 128, (rows, k)).to(torch.int8) for rows in (m, 21))
    check_op("i8i8bf16", x, w, 0.37, split_k, stored=["guarded"])
    check_op("i8i8bf16_dynamic", x, w, torch.tensor(0.37), split_k)
