"""A row of core/formats.h. Code reads that row, and never compares a recipe's name."""

from dataclasses import dataclass

import torch
from torch import Tensor

from genai_ops.ops.codes import E2M1_MAGNITUDES
from genai_ops.ops.fakes import count_blocks
from genai_ops.ops.linear import _quantize, _quantize_with_scale
from genai_ops.runtime.dtypes import FLOAT_DTYPES, FP8_DTYPES

Block = tuple[int, int]
"""The rows, and the depth along K, that share a scale. 0 stands for the whole side."""


def _largest(dtype: torch.dtype) -> float:
    return (torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)).max


@dataclass(frozen=True)
class Format:
    element: torch.dtype
    """Of the tensor of codes. Two of 4 bits share a uint8, the first in its low half."""
    element_name: str
    bits: int
    scale: torch.dtype
    """uint8 holds e8m0."""
    block: Block
    is_mixed: bool
    """Whether each row has a scale for each short block, as in the 4-bit and MX formats."""
    has_fp8_rows: bool
    """Whether both operands are FP8, with no scale that varies along K."""
    tensor_scale: bool
    activations: torch.dtype
    activation_block: Block
    multiplies: bool
    amax_floor: float

    @property
    def is_fp8(self) -> bool:
        """Whether it is one of `Fp8Linear`'s."""
        return self.element in FP8_DTYPES and not self.is_mixed

    @property
    def is_integer(self) -> bool:
        return self.element_name.startswith("int")

    @property
    def is_blocked(self) -> bool:
        """Whether a weight's scales vary along K."""
        return self.block[1] > 0

    @property
    def quantizes_input(self) -> bool:
        return self.activations not in FLOAT_DTYPES

    @property
    def largest_code(self) -> float:
        if self.bits == 4:
            return 7 if self.is_integer else E2M1_MAGNITUDES[-1]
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
