"""How each recipe quantizes a weight and an input."""

from typing import NamedTuple

import torch
from torch import Tensor

from genai_ops._backends import use_fp8
from genai_ops._core import GROUPWISE_SIDE
from genai_ops.quantize import (
    quantize_fp8_block,
    quantize_fp8_group,
    quantize_fp8_per_row,
    quantize_fp8_per_tensor,
    quantize_fp8_per_tensor_fixed_scale,
)

RECIPES = ("rowwise", "weight-only", "groupwise", "tensorwise")
BLOCK = (GROUPWISE_SIDE, GROUPWISE_SIDE)
INPUT_SCALES = ("input_scale", "input_scale_ub")


class Fp8Weight(NamedTuple):
    """All that a layer needs besides its bias."""

    codes: Tensor
    scale: Tensor
    """fp32, of `scale_shape`."""
    recipe: str
    block_size: tuple[int, int] = BLOCK
    input_scale: Tensor | None = None
    input_scale_ub: Tensor | None = None


def check_recipe(caller: str, recipe: str) -> None:
    if recipe not in RECIPES:
        raise ValueError(f"{caller}: recipe is {recipe!r}, but must be one of {RECIPES}")


def scale_shape(
    recipe: str, n: int, k: int, block_size: tuple[int, int] = BLOCK
) -> tuple[int, int]:
    """One scale for each block of the weight, so both sizes are there even where they are 1."""
    if recipe == "groupwise":
        return -(-n // block_size[0]), -(-k // block_size[1])
    return 1 if recipe == "tensorwise" else n, 1


def quantize_weight(recipe: str, weight: Tensor) -> Fp8Weight:
    """To e4m3fn on every device, so that it does not matter where a model is quantized."""
    with use_fp8(torch.float8_e4m3fn):
        if recipe == "groupwise":
            return Fp8Weight(*quantize_fp8_block(weight, *BLOCK), recipe)
        quantize = quantize_fp8_per_tensor if recipe == "tensorwise" else quantize_fp8_per_row
        codes, scale = quantize(weight)
    return Fp8Weight(codes, scale.reshape(scale_shape(recipe, *weight.shape)), recipe)


def quantize_input(
    x: Tensor, recipe: str, block_k: int, fixed: Tensor | None, cap: Tensor | None, halved: bool
) -> tuple[Tensor, Tensor]:
    """The codes of [M, K], and [M, blocks] of scales. The core does the usual cases by itself.

    `fixed` has one scale, or one for each row. With `halved`, the device's FP8 is e4m3fnuz.
    """
    rows, along = len(x), max(-(-x.shape[1] // block_k), 1) if recipe == "groupwise" else 1
    if fixed is not None:
        scale = fixed.reshape(-1, 1) * (2 if halved else 1)  # It was chosen for e4m3fn's range.
        x, divisor = (x, scale) if len(scale) == 1 else (x / scale, scale.new_ones(1))
        return quantize_fp8_per_tensor_fixed_scale(x, divisor), scale.expand(rows, along)
    if recipe == "groupwise":
        return quantize_fp8_group(x, block_k, cap)
    quantize = quantize_fp8_per_tensor if recipe == "tensorwise" else quantize_fp8_per_row
    codes, scale = quantize(x, scale_ub=cap)
    return codes, scale.reshape(-1, 1).expand(rows, 1)
