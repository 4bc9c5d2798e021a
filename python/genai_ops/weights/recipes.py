"""A recipe names a format, and quantizing by it gives a `QuantizedWeight`."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from genai_ops.ops.codes import block_values
from genai_ops.ops.fakes import count_blocks
from genai_ops.ops.linear import _quantize, dequantized
from genai_ops.runtime import core
from genai_ops.weights.formats import Block as Block
from genai_ops.weights.formats import Format as Format
from genai_ops.weights.rounding import rounded

BLOCK = (core.GROUPWISE_SIDE, core.GROUPWISE_SIDE)
INPUT_SCALES = ("input_scale", "input_scale_ub")
PARTS = {
    "weight": "codes",
    "weight_scale": "scale",
    "weight_zero_point": "zero_point",
    "weight_global_scale": "global_scale",
    "input_order": "order",
}
"""A weight's keys in a state dict, and their fields in a `QuantizedWeight`."""
STACKED = (*PARTS.values(), "input_scale")
"""The fields that have a dimension for the experts."""

FORMATS = {name: Format(**row) for name, row in core.FORMATS.items()}
ALL_RECIPES = tuple(FORMATS)
RECIPES = tuple(name for name, row in FORMATS.items() if row.is_fp8)
"""Those of `Fp8Linear`. Released programs hand it each of these."""


class QuantizedWeight(NamedTuple):
    """A quantized weight [N, K] as plain tensors: all that a layer needs besides its bias."""

    codes: Tensor
    """[N, K]; or uint8 [N, K / 2] of 4-bit codes, the first in each byte's low half."""
    scale: Tensor
    """One for each block of the weight: [blocks along N, blocks along K]."""
    recipe: str
    block_size: Block | None = None
    """The rows and columns that share a scale, if they are not the recipe's own."""
    input_scale: Tensor | None = None
    """fp32 [1]: a static scale for the input, in place of one that each call finds."""
    input_scale_ub: Tensor | None = None
    """fp32 [1]: an upper bound on the input's magnitude, where each call finds the scale."""
    zero_point: Tensor | None = None
    """For INT4: int8 from -8 to 7, one beside each scale, which is taken from each code."""
    global_scale: Tensor | None = None
    """For NVFP4: fp32 [1], which divides every scale."""
    order: Tensor | None = None
    """For INT4 whose groups are not adjacent: int32 [K], the input feature of each column."""

    @property
    def shape(self) -> tuple[int, int]:
        """N and K."""
        return self.codes.shape[-2], self.codes.shape[-1] * 8 // self.format.bits

    @property
    def parts(self) -> dict[str, Tensor]:
        """By their keys in a state dict."""
        return {
            key: each for key, name in PARTS.items() if (each := getattr(self, name)) is not None
        }

    @property
    def format(self) -> Format:
        return format_of(self.recipe, self.block_size)

    def of_expert(self, index: int) -> "QuantizedWeight":
        """Views of one expert of a weight [E, N, K]. All share its `input_scale_ub`."""
        stacks = {field: getattr(self, field) for field in STACKED}
        return self._replace(**{k: each[index] for k, each in stacks.items() if each is not None})

    def in_blocks_of(self, depth: int) -> "QuantizedWeight":
        """The same 4-bit weight, with a scale for each `depth`, which divides its block and K."""
        if (block := self.format.block[1]) == depth:
            return self
        own = torch.arange(0, self.shape[1], depth, device=self.scale.device) // block
        zero_point = None if self.zero_point is None else self.zero_point[:, own]
        return self._replace(scale=self.scale[:, own], zero_point=zero_point, block_size=(1, depth))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The floats that the codes and scales stand for."""
        if self.codes.dim() == 3:
            return torch.stack(
                [self.of_expert(i).dequantize(dtype) for i in range(len(self.codes))]
            )
        row, scale = self.format, self.scale
        if scale.dim() != 2:  # Broadcasting would lay one scale for each row along K.
            scale = scale.reshape(scale_shape(self.recipe, *self.shape, self.block_size))
        if not row.is_mixed:
            return dequantized(self.codes, scale, row.block, dtype)
        parts = scale, self.zero_point, self.global_scale
        values = block_values(self.codes, row.element_name, *parts).to(dtype)
        return values if self.order is None else values.index_select(1, self.order.argsort())


def check_recipe(caller: str, recipe: str, allowed: tuple[str, ...] = ALL_RECIPES) -> None:
    if recipe not in allowed:
        raise ValueError(f"{caller}: recipe is {recipe!r}, but must be one of {allowed}")


def check_activations(caller: str, recipe: str, activations: str | None) -> None:
    """None stands for the recipe's own."""
    row = FORMATS[recipe]
    own = {torch.bfloat16: "bf16", torch.int8: "int8"}.get(row.activations, "fp8")
    allowed = (None, own, *["int8"] * (row.bits == 4))
    if activations not in allowed:
        raise ValueError(
            f"{caller}: activations is {activations!r}, but with the {recipe} recipe "
            f"it must be one of {allowed}"
        )


def why_unfit(recipe: str, k: int, block_size: Block | None = None) -> str:
    """Why a weight of this depth cannot take the recipe, or ""."""
    row = format_of(recipe, block_size)
    if row.is_mixed and k % row.block[1]:
        return f"in_features is {k}, but the {recipe} recipe needs a multiple of {row.block[1]}"
    return ""


def format_of(recipe: str, block_size: Block | None = None) -> Format:
    """A checkpoint may give a blocked format another block size."""
    row = FORMATS[recipe]
    if block_size is None or block_size == row.block or not row.is_blocked:
        return row
    if row.is_mixed:
        return replace(row, block=block_size)
    return replace(row, block=block_size, activation_block=(1, block_size[1]))


def scale_shape(recipe: str, n: int, k: int, block_size: Block | None = None) -> tuple[int, int]:
    """One scale for each block of the weight, so both sizes are there even where they are 1."""
    return count_blocks(format_of(recipe, block_size).block, n, k)


def quantize_weight(
    recipe: str, weight: Tensor, moments: Tensor | None = None, largest: Tensor | None = None
) -> QuantizedWeight:
    """To the same type on every device, so that it does not matter where a model is quantized.

    A 4-bit or MX weight is fitted to its inputs' `moments`, as nn/calibration.py finds them. For a
    part of an NVFP4 weight, `largest` is the largest magnitude in the whole.
    """
    row = FORMATS[recipe]
    if row.is_mixed:
        codes, scale, global_scale = rounded(row, weight, moments, largest)
        return QuantizedWeight(codes, scale, recipe, row.block, global_scale=global_scale)
    parts = _quantize(weight, row.element, *row.block, row.multiplies, row.amax_floor, None)
    return QuantizedWeight(*parts, recipe)
