"""Calls torch's attention in the shapes that its CPU kernel runs fastest.

Operands are [batch, heads, length, size], and results [batch, length, ...].
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_BAND, _LONGEST_IN_BANDS = 128, 768


def for_one_token(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """With a few rows of queries for each key head. On one row, bf16 is several times slower."""
    batch, heads, _, size = q.shape
    if heads != k.shape[1]:
        rows = q.view(batch, k.shape[1], heads // k.shape[1], size)
        result = scaled_dot_product_attention(rows, k, v, mask, scale=scale)
    else:
        result = scaled_dot_product_attention(q.expand(-1, -1, 2, -1), k, v, mask, scale=scale)
        result = result[:, :, 0]
    return result.reshape(batch, 1, heads * size)


def gains_from_bands(q: Tensor, k: Tensor) -> bool:
    """The kernel skips masked keys only in blocks of 512, so a shorter prompt pays for them all."""
    if torch.compiler.is_compiling():
        return False
    return 2 * _BAND < q.shape[2] == k.shape[2] <= _LONGEST_IN_BANDS


def causal_in_bands(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Each band of queries gets only the keys up to its end."""
    length = q.shape[2]
    mask, bands = q.new_full((length, length), -torch.inf).triu_(1), []
    for start in range(0, length, _BAND):
        rows, keys = slice(start, start + _BAND), slice(start + _BAND)
        given = q[:, :, rows], k[:, :, keys], v[:, :, keys], mask[rows, keys]
        bands.append(scaled_dot_product_attention(*given, scale=scale, enable_gqa=True))
    return torch.cat([each.transpose(1, 2) for each in bands], 1)
