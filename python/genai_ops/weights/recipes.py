"""A recipe names a row of core/formats.h. Code reads that row, and never compares the name."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from genai_ops.ops.fakes import count_blocks
from genai_ops.ops.linear import _quantize, _quantize_with_scale, dequantized
from genai_ops.runtime import core
from genai_ops.runtime.dtypes import FLOAT_DTYPES, FP8_DTYPES

Block = tuple[int, int]
"""The rows, and the depth along K, that share a scale. 0 stands for the whole side."""
BLOCK = (core.GROUPWISE_SIDE, core.GROUPWISE_SIDE)
INPUT_SCALES = ("input_scale", "input_scale_ub")


def _largest(dtype: torch.dtype) -> float:
    return (torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)).max


@dataclass(frozen=True)
class Format:
    element: torch.dtype
    bits: int
    scale: torch.dtype
    block: Block
    zero_point: torch.dtype | None
    tensor_scale: bool
    activations: torch.dtype
    activation_block: Block
    multiplies: bool
    amax_floor: float

    @property
    def is_fp8(self) -> bool:
        return self.element in FP8_DTYPES

    @property
    def is_blocked(self) -> bool:
        """Whether a weight's scales vary along K."""
        return self.block[1] > 0

    @property
    def quantizes_input(self) -> bool:
        return self.activations not in FLOAT_DTYPES

    @property
    def has_fp8_rows(self) -> bool:
        """Whether both operands are FP8, with no scale that varies along K."""
        return self.activations in FP8_DTYPES and self.block[0] <= 1 and not self.is_blocked

    @property
    def largest_code(self) -> float:
        return _largest(self.element)

    @property
    def largest_input(self) -> float:
        """The largest code of a quantized input."""
        return _largest(self.activations if self.quantizes_input else self.element)

    def unclipped(self, x: Tensor, fixed: Tensor | None, cap: Tensor | None) -> Tensor:
        """`x`, with no gradient where a fixed scale or a cap clips it."""
        limit = cap if fixed is None else fixed.reshape(-1, 1) * self.largest_input
        return x if limit is None else x.where(x.abs() <= limit, x.detach())

    def quantize_input(
        self, x: Tensor, fixed: Tensor | None, cap: Tensor | None, halved: bool
    ) -> tuple[Tensor, Tensor]:
        """The codes of [M, K], and [M, blocks] of scales. The core does the usual cases itself.

        `fixed` has one scale, or one for each row. With `halved`, the device's FP8 is e4m3fnuz.
        """
        # A weight-only layer that is given an input scale quantizes its input as its weight is.
        codes_dtype = self.activations if self.quantizes_input else self.element
        dtype = None if codes_dtype in FP8_DTYPES else codes_dtype
        block = self.activation_block
        if fixed is None:
            codes, scale = _quantize(x, dtype, *block, self.multiplies, self.amax_floor, cap)
            return codes, scale.expand(x.shape[0], -1)
        if fixed.numel() == 1:  # It suits e4m3fn's range.
            codes, scale = _quantize_with_scale(x, dtype, fixed, halved)
        else:
            scale = fixed.reshape(-1, 1) * (2 if halved else 1)
            codes, _ = _quantize_with_scale(x / scale, dtype, scale.new_ones(1), False)
        return codes, scale.expand(x.shape[0], max(count_blocks(block, 1, x.shape[1])[1], 1))


FORMATS = {name: Format(**row) for name, row in core.FORMATS.items()}
ALL_RECIPES = tuple(FORMATS)
RECIPES = tuple(name for name, row in FORMATS.items() if row.is_fp8)
"""Those of `Fp8Linear`. Released programs hand it each of these."""


class QuantizedWeight(NamedTuple):
    """All that a layer needs besides its bias."""

    codes: Tensor
    scale: Tensor
    """Of `scale_shape`."""
    recipe: str
    block_size: Block | None = None
    input_scale: Tensor | None = None
    input_scale_ub: Tensor | None = None

    @property
    def format(self) -> Format:
        return format_of(self.recipe, self.block_size)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return dequantized(self.codes, self.scale, self.format.block, dtype)


def check_recipe(caller: str, recipe: str, allowed: tuple[str, ...] = ALL_RECIPES) -> None:
    if recipe not in allowed:
        raise ValueError(f"{caller}: recipe is {recipe!r}, but must be one of {allowed}")


def format_of(recipe: str, block_size: Block | None = None) -> Format:
    """A checkpoint may give a blocked format another block size."""
    row = FORMATS[recipe]
    if block_size is None or block_size == row.block or not row.is_blocked:
        return row
    return replace(row, block=block_size, activation_block=(1, block_size[1]))


def scale_shape(recipe: str, n: int, k: int, block_size: Block | None = None) -> tuple[int, int]:
    """One scale for each block of the weight, so both sizes are there even where they are 1."""
    return count_blocks(format_of(recipe, block_size).block, n, k)


def quantize_weight(recipe: str, weight: Tensor) -> QuantizedWeight:
    """To the same type on every device, so that it does not matter where a model is quantized."""
    row = FORMATS[recipe]
    parts = _quantize(weight, row.element, *row.block, row.multiplies, row.amax_floor, None)
    return QuantizedWeight(*parts, recipe)
