"""The grouped gradients are autograd's."""

import re

import pytest
import torch

import genai_ops
from samples import sample
from support import BF16, assert_same, check_op, integers

pytestmark = [pytest.mark.kernels("gemm"), pytest.mark.filterwarnings("error")]

F16 = torch.float16


def exact_gradients(x, w, dy, sizes):
    x, w = x.double().requires_grad_(), w.double().requires_grad_()
    groups = torch.arange(len(w)).repeat_interleave(sizes)
    y = torch.einsum("mk,mnk->mn", x[: len(groups)], w[groups])
    return torch.autograd.grad(y, (x, w), dy[: len(groups)].double())


@pytest.mark.parametrize(
    ("sizes", "spare", "n", "k", "dtype"),
    [
        ([3, 0, 70], 0, 24, 40, BF16),
        ([0, 1, 9, 0], 2, 7, 33, F16),
        ([5], 1, 1, 1, BF16),
        ([0, 0], 0, 3, 5, BF16),
        ([2], 0, 0, 5, BF16),
    ],
    ids=str,
)
def test_both_gradients(backend, sizes, spare, n, k, dtype):
    m, sizes = sum(sizes) + spare, torch.tensor(sizes)
    x, w, dy = (integers(*shape, dtype=dtype) for shape in ((m, k), (len(sizes), n, k), (m, n)))
    dx, dw = exact_gradients(x, w, dy, sizes)
    assert_same(check_op("bf16bf16bf16_grouped_grad", dy, w.mT, sizes), dx.to(dtype))
    flat = torch.zeros(m * k, dtype=dtype)
    genai_ops.bf16bf16bf16_grouped_grad(dy, w.mT, sizes, flat)
    assert_same(flat, dx.to(dtype).flatten())

    stored = ["guarded", "transposed", "every other"]
    assert_same(check_op("bf16bf16bf16_grouped_wgrad", dy, x, sizes, stored=stored), dw.to(dtype))
    output = torch.full(w.shape, torch.nan, dtype=F16 if dtype == BF16 else BF16)
    assert genai_ops.bf16bf16bf16_grouped_wgrad(dy, x, sizes, output) is output
    assert_same(output, dw.to(output.dtype))
    for sums in (torch.randn(w.shape), torch.randn(len(w), k, n).mT):
        expected = sums + dw.float()
        assert genai_ops.bf16bf16bf16_grouped_wgrad(dy, x, sizes, sums, True) is sums
        assert_same(sums, expected)


def test_the_transposes_of_large_operands_earn_no_warning():
    ones, sizes = torch.ones(1024, 1024, dtype=BF16), torch.tensor([1])
    assert (genai_ops.bf16bf16bf16_grouped_grad(ones[:1], ones[None].mT, sizes) == 1024).all()
    assert (genai_ops.bf16bf16bf16_grouped_wgrad(ones[:, :1], ones, sizes) == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output": None, "output_accum": True}, "output is None, but output_accum needs one"),
        (
            {"output_accum": True},
            "output has dtype torch.bfloat16, but must be torch.float32, since",
        ),
        ({"output": torch.ones(2, 5, 8)}, "output has dtype torch.float32, but must be torch.bf"),
        ({"output": integers(2, 8, 5, dtype=BF16)}, "output has shape [2, 8, 5], but M_sizes, X"),
        ({"W": integers(4, 8, dtype=BF16)}, "W has shape [4, 8], but X [3, 5] needs [3, K]"),
        ({"M_sizes": torch.tensor([1, 3])}, "M_sizes[1] is 3, but X [3, 5] has only 2 rows left"),
    ],
)
def test_message(changes, message):
    op = "bf16bf16bf16_grouped_wgrad"
    with pytest.raises((TypeError, ValueError), match=re.escape(f"{op}: {message}")):
        getattr(genai_ops, op)(**sample(op) | changes)
