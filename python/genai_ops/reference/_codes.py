"""What 4-bit and MX codes stand for, and where they and their scales lie, from the definitions."""

import math

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn


def nibbles(packed: Tensor) -> Tensor:
    """[..., K / 2] as int64 [..., K]."""
    k = torch.arange(2 * packed.shape[-1], device=packed.device)
    return packed.view(torch.uint8).long()[..., k // 2] // 16 ** (k % 2) % 16


def packed(codes: Tensor) -> Tensor:
    low, high = codes.long()[..., 0::2] % 16, codes.long()[..., 1::2] % 16
    return (low + 16 * high).to(torch.uint8)


def int4_values(codes: Tensor) -> Tensor:
    return torch.where(codes < 8, codes, codes - 16).double()


def e2m1_values(codes: Tensor) -> Tensor:
    exponent, half = (codes // 2 % 4).double(), (codes % 2).double() / 2
    magnitude = torch.where(exponent == 0, half, (1 + half) * 2 ** (exponent - 1))
    return torch.where(codes < 8, magnitude, -magnitude)


def e8m0_values(scale: Tensor) -> Tensor:
    codes = scale.view(torch.uint8).double()
    return torch.where(codes == 255, math.nan, 2 ** (codes - 127))


def to_e4m3(x: Tensor) -> Tensor:
    """Saturates."""
    return x.float().clamp(-448, 448).to(E4M3)


def along_k(values: Tensor, k: int) -> Tensor:
    """One for each element of a row, from one for each of its blocks."""
    return values.double().repeat_interleave(k // max(values.shape[-1], 1), dim=-1)[..., :k]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def blocked_size(rows: int, columns: int) -> int:
    return round_up(rows, 128) * round_up(columns, 4)


def blocked_places(rows: int, columns: int, device: torch.device) -> Tensor:
    """The index of each of [rows, columns] scales, once they are blocked."""
    r, c = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    tile = r // 128 * -(-columns // 4) + c // 4
    return tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4


def shuffled_places(rows: int, depth: int, for_fp8: bool, device: torch.device) -> Tensor | None:
    """The nibble that holds each of [rows, depth] preshuffled codes. None if they stay plain."""
    if rows % 16 or depth % (32 if for_fp8 else 16):
        return None
    n, k = torch.arange(rows, device=device)[:, None], torch.arange(depth, device=device)
    if for_fp8:
        within = 64 * (n % 8) + 16 * (k % 16 // 4) + 8 * (k % 32 // 16) + 4 * (n % 16 // 8) + k % 4
        return 512 * (n // 16 + rows // 16 * (k // 32)) + within
    within = 32 * (n % 8) + 8 * (k % 8 // 2) + 4 * (k % 2) + 2 * (k % 16 // 8) + n % 16 // 8
    return 256 * (n // 16 + rows // 16 * (k // 16)) + within
