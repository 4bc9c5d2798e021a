"""Bad input raises an error that names the op, the argument and the cause."""

import re

import pytest
import torch

import genai_ops
from samples import OPS, sample, tensors_in
from support import BF16, E4M3, integers

EVERY_TENSOR = [(op, name) for op in OPS for name, value in sample(op).items() if tensors_in(value)]
ANY_SHAPE = {("input", op) for op in OPS if "tensor" in op} | {("Index", "gather_along_first_dim")}


def call_with(op, name, change):
    """In a list, the last tensor is the one that changes."""
    arguments = sample(op)
    value = arguments[name]
    changed = [*value[:-1], change(value[-1])] if isinstance(value, list) else change(value)
    return getattr(genai_ops, op)(**{**arguments, name: changed})


@pytest.mark.parametrize(("op", "name"), EVERY_TENSOR)
def test_wrong_dtype(op, name):
    dtype = torch.int16 if name == "weights" else torch.float64
    with pytest.raises(TypeError, match=rf"^{op}: {name}(\[\d\])? has dtype {dtype}, but must"):
        call_with(op, name, lambda tensor: tensor.to(dtype))


@pytest.mark.parametrize(("op", "name"), EVERY_TENSOR)
def test_wrong_device(op, name):
    with pytest.raises(ValueError, match=rf"^{op}: .*{name}(\[\d\])? is on meta"):
        call_with(op, name, lambda tensor: tensor.to("meta"))


@pytest.mark.parametrize(
    ("op", "name"), [case for case in EVERY_TENSOR if case[::-1] not in ANY_SHAPE]
)
def test_wrong_shape(op, name):
    def change(tensor):
        return torch.ones(() if tensor.dim() >= 2 else (7,)).to(tensor.dtype)

    # Bucketize's sizes all follow from each other, so it can only name both that disagree.
    # So it is with a gather's two lists of indices.
    before = ".*" * ("bucket" in op or (op.startswith("gather") and name == "token_indices"))
    with pytest.raises(ValueError, match=rf"^{op}: {before}{name}(\[\d\])?( |$)"):
        call_with(op, name, change)


@pytest.mark.parametrize("op", OPS)
def test_missing_or_sparse_tensor(op):
    name, value = next(iter(sample(op).items()))
    missing = f"^{op}: {name} must be a tensor, not NoneType"
    if isinstance(value, list):  # Torch's dispatcher refuses this one itself.
        missing = f"{op}.* for argument '{name}'"
    with pytest.raises((TypeError, RuntimeError), match=missing):
        call_with(op, name, lambda _: None)
    with pytest.raises(TypeError, match=rf"^{op}: {name}(\[\d\])? must be a dense tensor"):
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
        (
            "f8f8bf16_groupwise",
            {"x_scale": torch.ones(3, 2)},
            "x_scale has shape [3, 2], but XQ [3, 200] in blocks of [1, 128] needs [2, 3], "
            "from k_major=False",
        ),
        ("f8f8bf16_blockwise", {"block_k": 0}, "block_k is 0, but must be from 1"),
        ("f8f8bf16_blockwise", {"block_n": 2}, "w_scale has shape [1, 2], but WQ [5, 200] in"),
        ("i8i8bf16", {"split_k": -1}, "split_k is -1"),
        ("bf16bf16bf16_grouped_stacked", {"num_sms": 0}, "num_sms is 0"),
        ("f8f8bf16_rowwise_grouped", {"w_scale": []}, "w_scale has 0 tensors, but XQ has 2"),
        ("bf16bf16bf16_grouped", {"W": []}, "W has 0 tensors, but X has 2"),
        ("bf16bf16bf16_grouped_cat", {"X": [], "W": []}, "X is empty"),
        (
            "bf16bf16bf16_grouped_cat",
            {"W": [torch.ones(5, 8, dtype=BF16), torch.ones(4, 6, dtype=BF16)]},
            "W[1] [4, 6] and W[0] [5, 8] differ in N",
        ),
        (
            "f8f8bf16_rowwise_grouped",
            {"XQ": [integers(3, 8), integers(2, 6, dtype=torch.float8_e5m2)]},
            "XQ[1] has dtype torch.float8_e5m2, but must be torch.float8_e4m3fn, as the first is",
        ),
        ("f8f8bf16_rowwise_grouped_mm", {"offsets": None}, "offsets is None, but is needed"),
        ("f8f8bf16_rowwise_grouped_mm", {"XQ": integers(2, 3, 8)}, "offsets must be None"),
        ("quantize_fp8_block", {"block_m": -2}, "block_m is -2"),
        ("quantize_fp8_group", {"group_size": 0}, "group_size is 0"),
        ("dequantize_fp8_block", {"block_k": 0}, "block_k is 0"),
        ("quantize_fp8_per_tensor", {"bs": torch.tensor(4)}, "bs is 4, but input [3, 8] allows 0"),
        ("quantize_fp8_per_tensor", {"input": torch.ones(8)}, "input has shape [8], but must be"),
        ("quantize_fp8_per_tensor_fixed_scale", {"scale": torch.zeros(1)}, "scale is 0.0"),
        ("silu_mul", {"x1": torch.ones(3, 8)}, "x1 has dtype torch.float32, but must be torch.bf"),
        ("silu_mul_quant", {"valid_token_count": torch.tensor([4])}, "valid_token_count[0] is 4"),
    ],
)
def test_message(op, changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(f"{op}: {message}")):
        getattr(genai_ops, op)(**sample(op) | changes)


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


def test_padding_a_large_weights_blocks_is_not_silent():
    x, w, ones = torch.ones(1, 1024).to(E4M3), torch.ones(1024, 1024).to(E4M3), torch.ones(1, 32)
    with pytest.warns(UserWarning, match="block_k is 32, so each call pads a copy of WQ"):
        assert (genai_ops.f8f8bf16_blockwise(x, w, ones, ones, 1, 1024, 32) == 1024).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(16, 64),), "src must be an FP8 tensor, not torch.float32"),
        ((integers(64),), "src has shape [64]"),
        ((integers(32, 64), 32), "NXdl is 32"),
    ],
)
def test_ck_preshuffle(arguments, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(f"ck_preshuffle: {message}")):
        genai_ops.ck_preshuffle(*arguments)


@pytest.mark.parametrize(
    ("op", "name"),
    [case for case in EVERY_TENSOR if case[1] in ("out", "output", "out_tokens", "Dst")],
)
def test_an_output_that_requires_a_gradient(op, name):
    with pytest.raises(ValueError, match=f"^{op}: {name} requires a gradient"):
        call_with(op, name, lambda tensor: tensor.requires_grad_() * 1)
    with torch.no_grad():
        call_with(op, name, lambda tensor: tensor.requires_grad_())


def test_a_bad_argument_with_meta_tensors():
    with pytest.raises(
        ValueError, match=r"^quantize_fp8_group: these arguments give the result no"
    ):
        genai_ops.quantize_fp8_group(torch.ones(3, 8, device="meta"), 0)
