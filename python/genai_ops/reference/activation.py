"""The activation references. The ops give the same bits."""

import math

import torch
from torch import Tensor

from genai_ops.reference._rounding import cast, multiplier, row_amax


def _exp(t: Tensor) -> Tensor:
    """e^t as 2^n · e^r, in plain fp32 steps. torch.exp's last bit differs from device to device."""
    t = t.nan_to_num().clamp(-30, 89)
    rounder = 1.5 * 2**23 + 127  # Adding this rounds to an integer.
    n = (t * (1 / math.log(2)) + rounder) - rounder
    r = t - n * 0.693359375 - n * (math.log(2) - 0.693359375)
    r2 = r * r
    low, high = r * (1 / 6) + 1 / 2, r2 * (1 / 720) + (r * (1 / 120) + 1 / 24)
    return ((high * r2 + low) * r2 + r + 1) * ((n.int() + 127) << 23).view(torch.float32)


def _gated(x0: Tensor, x1: Tensor, valid_token_count: Tensor | None) -> Tensor:
    y = x0.float() / (_exp(-x0.float()) + 1) * x1.float()
    if valid_token_count is None:
        return y
    rows = torch.arange(y.shape[:-1].numel(), device=y.device).reshape(*y.shape[:-1], 1)
    return y.masked_fill(rows >= valid_token_count.reshape(()), 0)


def silu_mul(x0: Tensor, x1: Tensor, valid_token_count: Tensor | None = None) -> Tensor:
    return _gated(x0, x1, valid_token_count).to(x0.dtype)


def silu_mul_quant(
    x0: Tensor, x1: Tensor, scale_ub: Tensor | None = None, valid_token_count: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    y = _gated(x0, x1, valid_token_count)
    factor = multiplier(row_amax(y), scale_ub)
    return cast(y * factor[..., None]), factor.reciprocal()
