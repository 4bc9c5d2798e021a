"""The steps of quantizing: a largest magnitude, a scale, and a cast."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from genai_ops._backends import default_fp8

_LOW_32 = 0xFFFFFFFF


def row_amax(x: Tensor) -> Tensor:
    return F.pad(x.abs(), (0, 1)).amax(dim=-1)  # The padding gives an empty row a maximum.


def _bounded(amax: Tensor, scale_ub: Tensor | None, floor: float) -> Tensor:
    if scale_ub is not None:
        amax = torch.minimum(amax, scale_ub.float().reshape(()))
    return amax.clamp(min=floor)


def _largest(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor, since torch turns a division with a Python number into a multiplication."""
    return torch.full_like(like, torch.finfo(dtype or default_fp8(like.device)).max)


def divisor(
    amax: Tensor, scale_ub: Tensor | None, floor: float = 1 / 512, dtype: torch.dtype | None = None
) -> Tensor:
    """The scale, which the values are divided by."""
    return _bounded(amax, scale_ub, floor) / _largest(amax, dtype)


def multiplier(amax: Tensor, scale_ub: Tensor | None) -> Tensor:
    """What the values are multiplied by. The scale is its reciprocal."""
    return _largest(amax) / _bounded(amax, scale_ub, 1e-12)


def cast(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Saturates, and gives every NaN the same sign, which arithmetic leaves to the CPU."""
    dtype = dtype or default_fp8(x.device)
    largest = torch.finfo(dtype).max
    return torch.where(x.isnan(), math.nan, x.clamp(-largest, largest)).to(dtype)


def _scramble(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _LOW_32
    return bits ^ (bits >> 16)


def round_randomly(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Rounds to the format's values, with the random bits that core/random.h defines."""
    seed = x.new_empty((), dtype=torch.int64).random_() & _LOW_32
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).reshape(*x.shape[:-1], 1)
    keys = _scramble((_scramble(rows) + seed) & _LOW_32)
    noise = _scramble(_scramble(torch.arange(x.shape[-1], device=x.device)) ^ keys) >> 16

    dtype = dtype or default_fp8(x.device)
    info = torch.finfo(dtype)
    mantissa_bits = 3 if dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz) else 2
    magnitude = x.abs().clamp(max=info.max).double()
    exponent = torch.frexp(magnitude.clamp(min=info.smallest_normal)).exponent - 1
    spacing = 2.0 ** (exponent - mantissa_bits)
    return ((magnitude / spacing + noise / 65536).floor() * spacing).float().copysign(x)
