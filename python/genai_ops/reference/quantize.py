"""The quantize references. The ops give the same bytes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def _row_scale(x: Tensor, scale_ub: Tensor | None, floor: float, dtype: torch.dtype) -> Tensor:
    amax = F.pad(x.abs(), (0, 1)).amax(dim=-1)  # The padding gives an empty row a maximum.
    if scale_ub is not None:
        amax = torch.minimum(amax, scale_ub.float().reshape(()))
    # On a GPU, torch turns division by a Python number into multiplication by its reciprocal.
    return amax.clamp(min=floor) / torch.full_like(amax, torch.finfo(dtype).max)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturates, and gives every NaN the same sign, which arithmetic leaves to the CPU."""
    largest = torch.finfo(dtype).max
    return torch.where(x.isnan(), math.nan, x.clamp(-largest, largest)).to(dtype)


def _scramble(bits: Tensor) -> Tensor:
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _LOW_32
    return bits ^ (bits >> 16)


def _round_randomly(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to the format's values, with the random bits that core/random.h defines."""
    seed = x.new_empty((), dtype=torch.int64).random_() & _LOW_32
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).reshape(*x.shape[:-1], 1)
    keys = _scramble((_scramble(rows) + seed) & _LOW_32)
    noise = _scramble(_scramble(torch.arange(x.shape[-1], device=x.device)) ^ keys) >> 16

    info = torch.finfo(dtype)
    mantissa_bits = 3 if dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz) else 2
    magnitude = x.abs().clamp(max=info.max).double()
    exponent = torch.frexp(magnitude.clamp(min=info.smallest_normal)).exponent - 1
    spacing = 2.0 ** (exponent - mantissa_bits)
    return ((magnitude / spacing + noise / 65536).floor() * spacing).float().copysign(x)


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | str | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = 1 / 512,
) -> tuple[Tensor, Tensor]:
    x = a.float()
    if zero_start_index_M is not None:
        rows = torch.arange(a.shape[-2], device=a.device)
        is_padding = rows >= zero_start_index_M.reshape(*a.shape[:-2], 1)
        x = x.masked_fill(is_padding[..., None], 0)
    scale = _row_scale(x, scale_ub, 1e-12 if eps_opt is None else eps_opt, torch.float8_e4m3fn)
    scaled = F.pad(x / scale[..., None], (0, -a.shape[-1] % (align_rows_to or 1)))
    device = output_device or a.device
    return _cast(scaled, torch.float8_e4m3fn).to(device), scale.to(device)


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    dtype = output_dtype or torch.float8_e4m3fn
    scale = _row_scale(input.float(), scale_ub, 1 / 512, dtype)
    scaled = input.float() / scale[..., None]
    return [_cast(_round_randomly(scaled, dtype) if stochastic_rounding else scaled, dtype), scale]


def dequantize_fp8_row(xq: Tensor, x_scale: Tensor) -> Tensor:
    return (xq.float() * x_scale.reshape(*xq.shape[:-1], 1)).to(torch.bfloat16)
