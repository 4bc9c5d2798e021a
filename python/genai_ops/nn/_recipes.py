"""How each recipe quantizes a weight. The core knows what each does with the input."""

import torch
from torch import Tensor

from genai_ops._backends import use_fp8
from genai_ops._core import GROUPWISE_SIDE
from genai_ops.quantize import quantize_fp8_block, quantize_fp8_per_row, quantize_fp8_per_tensor

RECIPES = ("rowwise", "weight-only", "groupwise", "tensorwise")


def check_recipe(caller: str, recipe: str) -> None:
    if recipe not in RECIPES:
        raise ValueError(f"{caller}: recipe is {recipe!r}, but must be one of {RECIPES}")


def scale_shape(recipe: str, n: int, k: int) -> tuple[int, int]:
    """One scale for each block of the weight, so both sizes are there even where they are 1."""
    if recipe == "groupwise":
        return -(-n // GROUPWISE_SIDE), -(-k // GROUPWISE_SIDE)
    return 1 if recipe == "tensorwise" else n, 1


def quantize_weight(recipe: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    """To e4m3fn on every device, so that it does not matter where a model is quantized."""
    with use_fp8(torch.float8_e4m3fn):
        if recipe == "groupwise":
            return quantize_fp8_block(weight, GROUPWISE_SIDE, GROUPWISE_SIDE)
        quantize = quantize_fp8_per_tensor if recipe == "tensorwise" else quantize_fp8_per_row
        codes, scale = quantize(weight)
    return codes, scale.reshape(scale_shape(recipe, *weight.shape))
