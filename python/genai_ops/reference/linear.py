"""A quantized linear layer of any recipe, from its format's row."""

import math

import torch
from torch import Tensor

from genai_ops.ops import RoundingMode
from genai_ops.reference import _codes, _microscaling
from genai_ops.reference._layouts import spread_scales
from genai_ops.reference._rounding import quantize_blocks
from genai_ops.reference.gemm import scaled_product
from genai_ops.runtime.dtypes import FP8_DTYPES
from genai_ops.weights.recipes import FORMATS

_TRIALS = (-8.0, -7.0, -7.35, -7.7, -8.3, -8.6)


def int4_scales(weight: Tensor, block: int) -> Tensor:
    """Tries a block's extreme at each of a few codes, and keeps the best fit by least squares.

    Each sum takes the block's elements in order, as the kernels do.
    """
    values = weight.float().unflatten(1, (weight.shape[1] // block, block)).movedim(-1, 0)
    low, high = values.amin(0), values.amax(0)
    top = high.where(high > -low, low)
    units = (values / top.where(top != 0, 1)).contiguous()
    mean, trials = sum(units.square()) / block, units.new_tensor(_TRIALS)[:, None, None]
    products, squares = units.new_zeros(2, len(_TRIALS), *top.shape)
    for unit in units:
        importance, codes = unit.square() + mean, (unit * trials).round_().clamp_(-8, 7)
        products += importance * unit * codes
        squares += codes.square_().mul_(importance)
    scales = products / squares.clamp(min=1e-30)
    return (scales.gather(0, (scales * products).argmax(0, keepdim=True))[0] * top).bfloat16()


def _rounded_in_blocks(weight: Tensor, recipe: str) -> Tensor:
    """A 4-bit or MX weight."""
    row, w, k = FORMATS[recipe], weight.float(), weight.shape[1]
    if row.is_integer:
        steps = _codes.along_k(int4_scales(w, row.block[1]), k)
        return (w / steps.float()).nan_to_num(0, 0, 0).round().clamp(-8, 7) * steps
    if row.bits == 8:
        codes, scale = _microscaling.mxfp8(w, row.block[1])
        return codes.double() * _codes.along_k(_codes.e8m0_values(scale), k)
    if row.tensor_scale:
        g = _microscaling.global_scale(w)
        codes, scale = _microscaling.nvfp4(w, g)
        steps = scale.double() / g
    else:
        codes, scale = _microscaling.mxfp4(w, row.block[1], RoundingMode.even)
        steps = _codes.e8m0_values(scale)
    return _codes.e2m1_values(_codes.nibbles(codes)) * _codes.along_k(steps, k)


def rounded_to_int8(x: Tensor, group_size: int) -> Tensor:
    """The fp64 values of an input under `activations="int8"`, beside a weight in such groups."""
    block = 1, math.gcd(group_size, 128)
    codes, scale = quantize_blocks(x.bfloat16(), *block, None, torch.int8)
    return codes.double() * spread_scales(scale, x, *block)


def rounded(
    x: Tensor, recipe: str, is_input: bool = False, fp8: torch.dtype | None = None
) -> Tensor:
    """The fp64 values that a weight's codes and scales stand for, or an input's.

    `fp8` replaces the row's FP8 type, as the device's own does for an input with a cap.
    """
    row = FORMATS[recipe]
    if row.is_mixed and not is_input:
        return _rounded_in_blocks(x, recipe)
    dtype, block = (row.activations, row.activation_block) if is_input else (row.element, row.block)
    if is_input and not row.quantizes_input:
        return x.to(dtype).double()
    dtype = fp8 if fp8 and dtype in FP8_DTYPES else dtype
    codes, scale = quantize_blocks(x, *block, None, dtype, row.multiplies, row.amax_floor)
    return codes.double() * spread_scales(scale, x, *block)


def quantized_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    recipe: str = "rowwise",
    activations: str | None = None,
) -> Tensor:
    """What `QuantizedLinear.from_float` computes, for a layer with this float weight and bias."""
    x, w = rounded(input, recipe, is_input=True), rounded(weight, recipe)
    if activations == "int8" and FORMATS[recipe].is_mixed:
        x = rounded_to_int8(input, FORMATS[recipe].block[1])
    return scaled_product(x, w, bias=bias).to(input.dtype)
