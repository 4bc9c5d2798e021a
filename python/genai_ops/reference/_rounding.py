"""The steps of quantizing: a largest magnitude, a scale, and a cast."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from genai_ops.ops.fakes import count_blocks
from genai_ops.reference._layouts import spread_scales
from genai_ops.runtime.backends import default_fp8

_LOW_32 = 0xFFFFFFFF


def row_amax(x: Tensor) -> Tensor:
    return F.pad(x.abs(), (0, 1)).amax(dim=-1)  # The padding gives an empty row a maximum.


def _largest(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor, since torch turns a division with a Python number into a multiplication."""
    dtype = dtype or default_fp8(like.device)
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return torch.full_like(like, info.max)


def _bounded(amax: Tensor, scale_ub: Tensor | None, floor: float) -> Tensor:
    if scale_ub is not None:
        amax = torch.minimum(amax, scale_ub.float().reshape(()))
    return amax.clamp(min=floor)


def divisor(
    amax: Tensor, scale_ub: Tensor | None, floor: float = 1 / 512, dtype: torch.dtype | None = None
) -> Tensor:
    """The scale, which the values are divided by."""
    return _bounded(amax, scale_ub, floor) / _largest(amax, dtype)


def multiplier(
    amax: Tensor, scale_ub: Tensor | None, floor: float = 1e-12, dtype: torch.dtype | None = None
) -> Tensor:
    """What the values are multiplied by. The scale is its reciprocal."""
    return _largest(amax, dtype) / _bounded(amax, scale_ub, floor)


def cast(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Saturates, and gives every NaN the same sign, which arithmetic leaves to the CPU."""
    dtype = dtype or default_fp8(x.device)
    largest = _largest(x.new_empty(()), dtype)
    x = x if dtype.is_floating_point else x.round()
    return torch.where(x.isnan(), math.nan, x.clamp(-largest, largest)).to(dtype)


def quantize_blocks(
    x: Tensor,
    block_m: int,
    block_k: int,
    scale_ub: Tensor | None,
    dtype: torch.dtype | None = None,
    multiplies: bool = True,
    floor: float = 1e-12,
) -> tuple[Tensor, Tensor]:
    """The codes of `x`, seen as [M, K], and a scale for each block. A size of 0 spans its side."""
    m, k = x.shape[:-1].numel(), x.shape[-1]
    down, along = count_blocks((block_m, block_k), m, k)
    rows, depth = max(min(block_m or m, m), 1), max(min(block_k or k, k), 1)
    padded = x.new_zeros(down * rows, along * depth, dtype=torch.float32)
    padded[:m, :k] = x.float().reshape(m, k)
    amax = padded.reshape(down, rows, along, depth).abs().amax(dim=(1, 3))
    factor = (multiplier if multiplies else divisor)(amax, scale_ub, floor, dtype)
    each = spread_scales(factor, x, block_m, block_k)
    scaled = x.float() * each if multiplies else x.float() / each
    return cast(scaled, dtype), factor.reciprocal() if multiplies else factor


def _scramble(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _LOW_32
    return bits ^ (bits >> 16)


def row_keys(x: Tensor, seed: Tensor | int) -> Tensor:
    """One for each row of `x`, as core/random.h defines them."""
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).reshape(*x.shape[:-1], 1)
    return _scramble((_scramble(rows) + seed) & _LOW_32)


def noise(keys: Tensor, columns: int) -> Tensor:
    """16 random bits for each column of each key's row."""
    return _scramble(_scramble(torch.arange(columns, device=keys.device)) ^ (keys & _LOW_32)) >> 16


def round_randomly(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Rounds to the format's values, with the random bits that core/random.h defines."""
    seed = x.new_empty((), dtype=torch.int64).random_() & _LOW_32
    bits = noise(row_keys(x, seed), x.shape[-1])

    dtype = dtype or default_fp8(x.device)
    info = torch.finfo(dtype)
    mantissa_bits = 3 if dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz) else 2
    magnitude = x.abs().clamp(max=info.max).double()
    exponent = torch.frexp(magnitude.clamp(min=info.smallest_normal)).exponent - 1
    spacing = 2.0 ** (exponent - mantissa_bits)
    return ((magnitude / spacing + bits / 65536).floor() * spacing).float().copysign(x)
