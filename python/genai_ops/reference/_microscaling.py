"""The steps of quantizing to an MX format or NVFP4: each block's scale, and then the codes.

A matrix is fp32 [M, K], and its scales are plain.
"""

import math

import torch
from torch import Tensor

from genai_ops.ops import RoundingMode
from genai_ops.reference import _codes
from genai_ops.reference._rounding import noise, row_keys


def as_matrix(x: Tensor) -> Tensor:
    return x.float().reshape(x.shape[:-1].numel(), x.shape[-1])


def _block_amax(x: Tensor, block: int) -> Tensor:
    """NaN for a block that is not all finite."""
    amax = x.reshape(len(x), x.shape[1] // block, block).abs().amax(-1)
    return amax.where(amax.isfinite(), math.nan)


def _e8m0(exponent: Tensor) -> Tensor:
    return (exponent.clamp(min=-127) + 127).nan_to_num(255).to(torch.uint8)


def _mxfp4_scales(amax: Tensor, mode: int, keys: Tensor | None = None) -> Tensor:
    exponent = amax.double().log2().floor()
    fraction = amax.double() / 2**exponent
    if keys is not None:
        steps_up = fraction + noise(~keys, amax.shape[1]).double() / 2**17 >= 2
    else:
        above: dict[int, float] = {RoundingMode.nearest: 2**0.5, RoundingMode.floor: 2}
        above |= {RoundingMode.even: 1.75, RoundingMode.ceil: 1}
        steps_up = fraction > above[mode]
    return _e8m0((exponent + steps_up).clamp(max=127) - 2)


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    """Zeros where the factor is NaN."""
    each = _codes.along_k(factor, x.shape[1]).float()
    return (x * each).masked_fill(each.isnan(), 0)


def _e2m1(x: Tensor, keys: Tensor | None = None) -> Tensor:
    """Packed codes: the nearest, the even one on a tie; or with `keys`, a neighbour at random."""
    grid = _codes.e2m1_values(torch.arange(8, device=x.device))
    magnitude = x.double().abs().clamp(max=6)
    below = (magnitude[..., None] >= grid[1:7]).sum(-1)
    part = (magnitude - grid[below]) / (grid[below + 1] - grid[below])
    if keys is None:
        steps_up = (part > 0.5) | ((part == 0.5) & (below % 2 == 1))
    else:
        steps_up = part > noise(keys, x.shape[1]).double() / 2**16
    return _codes.packed(below + steps_up + 8 * x.signbit())


def mxfp4(x: Tensor, block: int, mode: int, seed: int | None = None) -> tuple[Tensor, Tensor]:
    keys = None
    if mode == RoundingMode.stochastic:
        seed = int(torch.randint(2**32, (), device=x.device)) if seed is None else seed % 2**32
        keys = row_keys(x, seed)
    scale = _mxfp4_scales(_block_amax(x, block), mode, keys)
    return _e2m1(_scaled(x, 1 / _codes.e8m0_values(scale)), keys), scale


def mxfp8(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    ratio = (_block_amax(x, block).double() / 448).float()
    scale = _e8m0(ratio.double().log2().ceil())
    return _codes.to_e4m3(_scaled(x, 1 / _codes.e8m0_values(scale))), scale


def nvfp4(x: Tensor, g: Tensor | None, in_powers_of_two: bool = False) -> tuple[Tensor, Tensor]:
    g, amax = x.new_ones(()) if g is None else g.reshape(()), _block_amax(x, 16)
    if in_powers_of_two:
        amax = (amax * g).where((amax * g).isfinite(), math.nan)
        wanted = _codes.e8m0_values(_mxfp4_scales(amax, RoundingMode.even))
    else:
        wanted = (amax.double() / 6).float() * g
    scale = _codes.to_e4m3(wanted.clamp(min=2**-9).where(~wanted.isnan(), math.nan))
    return _e2m1(_scaled(x, g / scale.float())), scale


def global_scale(x: Tensor) -> Tensor:
    if not x.any():
        return x.new_ones((), dtype=torch.float32)
    return (448 * 6 / x.float().abs().max()).clamp(max=2.0**100)
