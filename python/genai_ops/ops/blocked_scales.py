"""The blocked ("swizzled") layout of MX and NVFP4 scales: tiles of 128 rows by 4 columns."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from genai_ops.ops.checks import refuse_shape, require_tensor
from genai_ops.ops.storage_types import viewed
from genai_ops.runtime.arrays import takes_arrays

TILE_ROWS, TILE_COLUMNS = 128, 4
_BANDS = 4  # A tile's rows are in bands of 32, which are interleaved.


def padded_shape(rows: int, columns: int) -> tuple[int, int]:
    return (
        (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS,
        (columns + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS,
    )


def _bits(x: Tensor) -> Tensor:
    """Torch can do little with its one-byte floats, and e8m0 has no zero to pad with."""
    return viewed(x, torch.uint8) if x.itemsize == 1 else x


@takes_arrays
def to_blocked(x: Tensor) -> Tensor:
    """Plain scales [R, C] as flat blocked ones, padded with zeros to whole tiles.

    Each matrix of a stack is blocked alone: [G, R, C] gives [G, size].
    """
    require_tensor("to_blocked", "x", x)
    if x.dim() < 2:
        refuse_shape("to_blocked", "x", x, "must be [..., R, C]")
    *leading, r, c = x.shape
    rows, columns = padded_shape(r, c)
    bits = _bits(x)
    padded = bits.new_zeros((*leading, rows, columns))
    padded[..., :r, :c] = bits
    down = math.prod(leading) * (rows // TILE_ROWS), _BANDS, TILE_ROWS // _BANDS
    tiles = padded.view(*down, columns // TILE_COLUMNS, TILE_COLUMNS).transpose(1, 3)
    return viewed(tiles.reshape(*leading, rows * columns), x.dtype)


def unblocked(caller: str, name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    *leading, r, c = shape
    rows, columns = padded_shape(r, c)
    if x.numel() != (needed := math.prod(leading) * rows * columns):
        refuse_shape(caller, name, x, f"scales of {list(shape)} are {needed} values once blocked")
    counts = math.prod(leading) * (rows // TILE_ROWS), columns // TILE_COLUMNS
    tiles = _bits(x).reshape(*counts, TILE_ROWS // _BANDS, _BANDS, TILE_COLUMNS).transpose(1, 3)
    return viewed(tiles.reshape(*leading, rows, columns)[..., :r, :c].contiguous(), x.dtype)


@takes_arrays
def from_blocked(x: Tensor, original_shape: Sequence[int]) -> Tensor:
    """Undoes `to_blocked`. `x` may have any shape."""
    require_tensor("from_blocked", "x", x)
    is_a_shape = isinstance(original_shape, Sequence) and len(original_shape) >= 2
    if not is_a_shape or not all(
        isinstance(size, (int, torch.SymInt)) and size >= 0 for size in original_shape
    ):
        raise ValueError(
            f"from_blocked: original_shape is {original_shape!r}, but must be (..., R, C)"
        )
    return unblocked("from_blocked", "x", x, original_shape)
