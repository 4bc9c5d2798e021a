"""The ops behind the layers whose scales vary along K in short blocks: 4-bit and MX ones."""

import math
from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.blocked_scales import TILE_ROWS, padded_shape
from genai_ops.ops.codes import block_values, from_panels
from genai_ops.ops.linear import _unpack_weight, bias_gradient
from genai_ops.ops.registry import op
from genai_ops.runtime import core

EVEN, RCEIL, E4M3_SCALES = 2, 5, -1
"""Some values of `_microscale`'s `rounding`. From 0 to 4 it is MSLK's `RoundingMode`."""


def _microscaled(a: Any) -> tuple[Tensor, Tensor]:
    *leading, k = a.x.shape
    rows, shape = math.prod(leading), [*leading, k // a.block]
    if a.blocked:
        shape = list(padded_shape(rows, shape[-1]))
        if a.m_sizes is not None:
            shape[0] = rows + (TILE_ROWS - 1) * a.m_sizes.numel()
    codes = a.x.new_empty((*leading, k // 2 if a.to_fp4 else k), dtype=torch.uint8)
    return codes, codes.new_empty(shape)


@op(_microscaled, caller=lambda a: a.caller)
def _microscale(
    x: Tensor,
    to_fp4: bool,
    block: int,
    rounding: int,
    blocked: bool,
    global_scale: Tensor | None,
    m_sizes: Tensor | None,
    seed: Tensor | None,
    caller: str,
    name: str,
) -> tuple[Tensor, Tensor]:
    """The bytes of e2m1 or e4m3fn codes for [..., K], and of a scale for each `block`.

    Scales are [..., K / block], or blocked in their padded 2-D shape, each group alone.
    `global_scale` multiplies each group of `x`. An int64 `seed` rounds the codes stochastically.
    `caller` and `name` are what errors call the op and `x`.
    """


def _in_int4(a: Any) -> tuple[Tensor, Tensor]:
    *leading, k = a.x.shape
    codes = a.x.new_empty((*leading, k // 2), dtype=torch.uint8)
    return codes, codes.new_empty((*leading, k // a.block), dtype=torch.bfloat16)


@op(_in_int4)
def _quantize_int4(x: Tensor, block: int, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    """The bytes of INT4 codes for [..., K], and a bf16 scale for each `block`.

    Each scale has the least squared error of a few that are tried. The fp32 `importance`, [K], says
    how much each column's error counts.
    """


def _input_gradient(a: Any, gradient: Tensor) -> Tensor:
    """Rounding the input counts as the identity. The widened weight is freed at once."""
    row, n = core.FORMATS[a.recipe], a.out_features
    codes = _unpack_weight(a.weight, a.layout, n, a.in_features * row["bits"] // 8)
    zero_point = None if a.zero_point is None else from_panels(a.zero_point, n)
    scale = from_panels(a.weight_scale, n, row["scale"])
    weight = block_values(codes, row["element_name"], scale, zero_point)
    return gradient @ (weight if a.factor is None else weight.mul_(a.factor)).to(gradient.dtype)


@op(
    lambda a: a.input.new_empty((*a.input.shape[:-1], a.out_features)),
    gradients={"input": _input_gradient, "bias": bias_gradient},
    buffers=["weight", "weight_scale", "zero_point", "factor", "bias"],
    caller=lambda _: "QuantizedLinear",
)
def _mixed_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    zero_point: Tensor | None,
    factor: Tensor | None,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    recipe: str,
    layout: str,
    in_int8: bool,
) -> Tensor:
    """Multiplies `input`, in bf16 or in blocks of int8, by a packed weight.

    The scales and zero points are in panels. One fp32 `factor` multiplies every scale.
    """
