"""Bad input raises an error that names the op, the argument and the cause."""

import re

import pytest
import torch

import genai_ops
from support import E4M3, integers

BF16 = torch.bfloat16


def good_arguments(op):
    """In order, with every tensor argument that the op reads."""
    xq, wq, x, bias = integers(3, 8), integers(5, 8), torch.ones(3, 8, dtype=BF16), torch.ones(5)
    q4 = {"XQ": xq, "WQ": wq, "x_scale": torch.ones(3), "w_scale": torch.ones(5)}
    cap = torch.ones(1)
    return {
        "f8f8bf16_rowwise": {**q4, "bias": bias},
        "f8f8f16_rowwise": {**q4, "bias": bias},
        "f8f8bf16_rowwise_out": {**q4, "output": torch.ones(3, 5, dtype=BF16), "bias": bias},
        "bf16f8bf16_rowwise": {"X": x, "WQ": wq, "w_scale": torch.ones(5), "bias": bias},
        "bf16bf16bf16": {"X": x, "W": wq.to(BF16), "bias": bias},
        "quantize_fp8_row": {"a": x, "scale_ub": cap, "zero_start_index_M": torch.tensor([2])},
        "quantize_fp8_per_row": {"input": x, "scale_ub": cap},
        "dequantize_fp8_row": {"xq": xq, "x_scale": torch.ones(3)},
    }[op]


OPS = genai_ops.reference.__all__
EVERY_TENSOR = [(op, name) for op in OPS for name in good_arguments(op)]


def call_with(op, name, change):
    arguments = good_arguments(op)
    return getattr(genai_ops, op)(**{**arguments, name: change(arguments[name])})


@pytest.mark.parametrize(("op", "name"), EVERY_TENSOR)
def test_wrong_dtype(op, name):
    with pytest.raises(TypeError, match=f"^{op}: {name} has dtype torch.float64, but must be"):
        call_with(op, name, lambda tensor: tensor.double())


@pytest.mark.parametrize(("op", "name"), EVERY_TENSOR)
def test_wrong_device(op, name):
    with pytest.raises(ValueError, match=f"^{op}: .*{name} is on meta"):
        call_with(op, name, lambda tensor: tensor.to("meta"))


@pytest.mark.parametrize(("op", "name"), EVERY_TENSOR)
def test_wrong_shape(op, name):
    def change(tensor):
        return torch.ones(() if tensor.dim() == 2 else (7,)).to(tensor.dtype)

    with pytest.raises(ValueError, match=f"^{op}: {name} "):
        call_with(op, name, change)


@pytest.mark.parametrize("op", OPS)
def test_missing_or_sparse_tensor(op):
    name = next(iter(good_arguments(op)))
    with pytest.raises(TypeError, match=f"^{op}: {name} must be a tensor, not NoneType"):
        call_with(op, name, lambda _: None)
    with pytest.raises(TypeError, match=f"^{op}: {name} must be a dense tensor"):
        call_with(op, name, lambda tensor: tensor.float().to_sparse())


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (
            "f8f8bf16_rowwise",
            {"w_scale": torch.ones(4)},
            "w_scale has 4 values, but WQ [5, 8] needs one per row (5)",
        ),
        (
            "f8f8bf16_rowwise",
            {"x_scale": torch.ones(1)},
            "x_scale has 1 value, but XQ [3, 8] needs one per row (3)",
        ),
        (
            "f8f8bf16_rowwise",
            {"WQ": torch.ones(5, 9).to(E4M3)},
            "XQ [3, 8] and WQ [5, 9] differ in their last size, K",
        ),
        (
            "f8f8bf16_rowwise_out",
            {"output": torch.ones(5, 3, dtype=BF16)},
            "output has shape [5, 3], but XQ [3, 8] and WQ [5, 8] give [3, 5]",
        ),
        (
            "f8f8bf16_rowwise_out",
            {"output": torch.ones(5, dtype=BF16).expand(3, 5)},
            "output has elements that share memory",
        ),
        (
            "bf16bf16bf16",
            {"W": torch.ones(2, 5, 8, dtype=BF16)},
            "X has shape [3, 8], but W [2, 5, 8] needs [2, M, K]",
        ),
        ("quantize_fp8_row", {"scale_ub": torch.zeros(1)}, "scale_ub is 0.0, but must be above 0"),
        ("quantize_fp8_row", {"scale_ub": torch.tensor(torch.nan)}, "scale_ub is nan"),
        ("quantize_fp8_row", {"align_rows_to": 0}, "align_rows_to is 0"),
        ("quantize_fp8_row", {"eps_opt": 0.0}, "eps_opt is 0.0"),
        (
            "quantize_fp8_row",
            {"zero_start_index_M": torch.tensor([4])},
            "zero_start_index_M[0] is 4, but a [3, 8] allows 0 to 3",
        ),
        ("quantize_fp8_row", {"zero_start_index_M": torch.tensor([-1])}, "zero_start_index_M[0]"),
        ("quantize_fp8_per_row", {"output_dtype": torch.int8}, "output_dtype is torch.int8"),
    ],
)
def test_message(op, changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(f"{op}: {message}")):
        getattr(genai_ops, op)(**good_arguments(op) | changes)


def test_a_tensor_whose_memory_was_freed():
    def freed(tensor):
        tensor.untyped_storage().resize_(0)
        return tensor

    with pytest.raises(ValueError, match=re.escape("W [5, 8] has no memory behind it")):
        call_with("bf16bf16bf16", "W", freed)


def test_copying_a_large_weight_is_not_silent():
    x, w = torch.ones(1, 1024, dtype=BF16), torch.ones(1024, 1024, dtype=BF16)
    with pytest.warns(UserWarning, match="W .* is not contiguous along K"):
        assert (genai_ops.bf16bf16bf16(x, w.T) == 1024).all()
