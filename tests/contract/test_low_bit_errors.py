"""Bad input to a 4-bit or MX function raises an error that names it, the argument and the cause."""

import re

import pytest
import torch

import genai_ops
from low_bit import grouped_by_depth, quantizer_samples, random_bytes
from samples import sample
from support import BF16, E4M3, integers

ALONG_K = grouped_by_depth("mxfp8", 3, 5, (32, 64))
EVERY_TENSOR = [
    (function, name)
    for function, arguments in quantizer_samples().items()
    for name, value in arguments.items()
    if torch.is_tensor(value)
]


def groups(count, *names):
    return dict.fromkeys(names, torch.ones(count, 16))


MESSAGES = {
    "bf16i4bf16_rowwise": [
        (
            {"W": random_bytes(16, 64)},
            "X [3, 64] and W [16, 64] differ in their last size, K, where",
        ),
        (groups(3, "w_scale_group", "w_zero_group"), "w_scale_group [3, 16] has 3 groups along K"),
        (groups(64, "w_scale_group", "w_zero_group"), "w_scale_group [64, 16] has 64 groups"),
        (groups(1, "w_zero_group"), "w_zero_group has shape [1, 16], but must match w_scale_group"),
        ({"w_scale_group": torch.ones(16, 2)}, "w_scale_group has shape [16, 2], but W [16, 32]"),
    ],
    "bf16i4bf16_shuffled": [
        (groups(8, "w_scale_group", "w_zero_group"), "W is preshuffled, so its groups must be"),
    ],
    "bf16i4bf16_rowwise_batched": [
        (groups(3, "w_scale"), "w_scale has shape [3, 16], but WQ [2, 16, 32] needs [2, Kg, 16]"),
    ],
    "f8i4bf16_shuffled": [
        ({"w_scale_group": integers(2, 16)}, "w_scale_group has shape [2, 16], but WQ [16, 32]"),
    ],
    "f8i4bf16_shuffled_grouped": [({"M_sizes": torch.tensor([2, 2])}, "M_sizes")],
    "f4f4bf16": [
        ({"mxfp4_block_size": 8}, "mxfp4_block_size is 8, but must be 32 or 16"),
        ({"global_scale": None}, "x_scale has dtype torch.float8_e4m3fn, but must be"),
        (
            {"XQ": random_bytes(3, 4), "WQ": random_bytes(5, 4)},
            "XQ [3, 4] has a K of 8, which must",
        ),
        ({"w_scale": integers(5, 4)}, "w_scale [5, 4] has 20 values, but WQ [5, 32] needs 512"),
    ],
    "f4f4bf16_grouped_stacked": [
        ({"x_scale": integers(512)}, "x_scale lacks the scales of the group where M_sizes[1] is 2"),
        ({"starting_row_after_padding": torch.tensor([-128, 0, 0])}, "x_scale lacks the scales"),
        ({"global_scale": torch.ones(3)}, "global_scale has 3 values"),
    ],
    "mx8mx8bf16_grouped_mm": [
        (
            ALONG_K | {"offsets": torch.tensor([16, 96])},
            "offsets[0] is 16, but groups along K must",
        ),
        (ALONG_K | {"w_scale": random_bytes(512)}, "x_scale or w_scale lacks the scales"),
    ],
    "mx8mx4bf16_grouped_mm": [({"WQ": random_bytes(32, 5)}, "WQ has shape [32, 5], but must be")],
    "preshuffle_i4": [
        ({"w_scale": integers(16, 2)}, "w_scale has shape [16, 2], but WQ [16, 16] needs"),
    ],
    "int4_row_quantize": [
        ({"group_size": 48}, "x has shape [3, 64], but K must be a multiple of group_size"),
        ({"group_size": 1}, "group_size is 1, but must be a positive multiple of 2"),
        ({"group_size": 32.0}, "group_size is 32.0, but must be an integer"),
    ],
    "int4_row_quantize_zp": [({"x": torch.ones(64)}, "x has shape [64], but must be [..., N, K]")],
    "pack_int4": [({"x": random_bytes(2, 3)}, "x has shape [2, 3], but must be [..., K], with an")],
    "quantize_int4_preshuffle": [
        ({"dtype": BF16}, "dtype is torch.bfloat16, but must be 'fp8' or 'bf16'"),
        ({"group_size": 8}, "group_size is 8, but must be a positive multiple of 16"),
    ],
    "triton_quantize_mx4": [
        ({"input": torch.ones(2, 48)}, "input has shape [2, 48], but its last size must be"),
        ({"rounding_mode": 5}, "rounding_mode is 5, but must be a RoundingMode"),
        ({"rounding_mode": "ceil"}, "rounding_mode is 'ceil', but must be an integer"),
        ({"seed": 0.5}, "seed is 0.5, but must be an integer"),
    ],
    "triton_quantize_mx4_unpack": [
        ({"group_size": 64}, "group_size is 64, but must be 32 or 16"),
        ({"ebits": 3}, "ebits and mbits are 3 and 1, but must be 2 and 1"),
    ],
    "quantize_mx4_stacked": [
        ({"m_sizes": torch.tensor([2, 2])}, "m_sizes"),
        ({"m_sizes": torch.tensor([]).long()}, "m_sizes is empty"),
    ],
    "triton_quantize_nvfp4": [({"global_scale": torch.ones(2)}, "global_scale [2] must hold")],
    "nvfp4_quantize_stacked": [({"global_scale": torch.ones(1)}, "global_scale has 1 value")],
    "calculate_group_max": [
        ({"m_sizes": torch.tensor([2, 2])}, "m_sizes is [2, 2], but"),
        ({"m_sizes": torch.tensor([-1, 2])}, "m_sizes is [-1, 2], but"),
        ({"m_sizes": torch.tensor(3)}, "m_sizes has shape [], but must be [G]"),
        ({"m_sizes": torch.tensor([3], device="meta")}, "m_sizes is on meta, but input is on cpu"),
    ],
    "to_mxfp8": [({"block_size": 8}, "block_size is 8, but must be a positive multiple of 16")],
    "to_blocked": [({"x": torch.ones(4)}, "x has shape [4], but must be [..., R, C]")],
    "from_blocked": [
        ({"original_shape": (3, 5)}, "x has shape [512], but scales of [3, 5] are 1024 values"),
        ({"original_shape": (3, -2)}, "original_shape is (3, -2), but must be"),
    ],
    "dequantize_mx4": [
        ({"group_size": 48}, "input_quantized has shape [3, 32], but K, twice its last size"),
        ({"scale": torch.ones(512).to(E4M3)}, "scale has dtype torch.float8_e4m3fn"),
    ],
    "dequantize_nvfp4": [
        ({"scale": integers(3, 4)}, "scale has shape [3, 4], but scales of [3, 4] are 512 values"),
        ({"global_scale": torch.ones(2)}, "global_scale has shape [2], but must hold one value"),
    ],
}


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [(function, *case) for function, cases in MESSAGES.items() for case in cases],
)
def test_message(function, changes, message):
    arguments = quantizer_samples().get(function) or sample(function)
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(f"{function}: {message}")):
        getattr(genai_ops, function)(**arguments | changes)


@pytest.mark.parametrize(("function", "name"), EVERY_TENSOR)
def test_what_is_no_dense_tensor_of_the_right_type(function, name):
    arguments = quantizer_samples()[function]
    wrong = {"must be a dense tensor": torch.ones(3, 64).to_sparse()}
    if name != "global_scale":
        wrong["must be a tensor, not NoneType"] = None
    if "blocked" not in function:
        wrong["has dtype torch.float64, but must be"] = torch.ones(arguments[name].shape).double()
    for message, value in wrong.items():
        with pytest.raises(TypeError, match=f"^{function}: {name} {message}"):
            getattr(genai_ops, function)(**arguments | {name: value})


def test_padding_a_large_weights_groups_is_not_silent():
    x, w, ones = torch.ones(1, 2048, dtype=BF16), random_bytes(1024, 1024), torch.ones(256, 1024)
    with pytest.warns(UserWarning, match="the groups have 8 elements, so each call copies W"):
        assert (genai_ops.bf16i4bf16_rowwise(x, w, 0 * ones, ones) == 2048).all()
