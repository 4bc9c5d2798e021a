"""The packed weight layout of core/problems.h. It stays in memory; what is saved is unpacked."""

import torch
import torch.nn.functional as F
from torch import Tensor

from genai_ops._core import PACK_DEPTH, PACK_ROWS


def pack(weight: Tensor) -> Tensor:
    """A packed copy of an FP8 [N, K]."""
    n, k = weight.shape
    bundles, steps = -(-n // PACK_ROWS), -(-k // PACK_DEPTH)
    codes = weight.view(torch.uint8)
    if n % PACK_ROWS or k % PACK_DEPTH:
        codes = F.pad(codes, (0, -k % PACK_DEPTH, 0, -n % PACK_ROWS))
    blocks = codes.reshape(bundles, PACK_ROWS, steps, PACK_DEPTH).transpose(1, 2)
    return blocks.clone(memory_format=torch.contiguous_format).view(weight.dtype)


def unpack(packed: Tensor, n: int, k: int) -> Tensor:
    """A contiguous [N, K] copy of a packed weight."""
    codes = packed.view(torch.uint8).transpose(1, 2).flatten(2).flatten(0, 1)[:n, :k]
    return codes.clone(memory_format=torch.contiguous_format).view(packed.dtype)
