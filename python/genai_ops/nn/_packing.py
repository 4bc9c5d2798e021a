"""How a layer holds its weight for each kind of back end. What is saved is always plain."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from genai_ops import fnuz
from genai_ops._backends import library_for, own_fp8
from genai_ops._core import PACK_DEPTH, PACK_ROWS, PADDED_DEPTH
from genai_ops._libraries import GpuLibrary


class Packing(NamedTuple):
    """core/problems.h describes the layouts."""

    in_rows: bool = False
    """A GPU's padded rows, and not a CPU's bundles."""
    halved: bool = False
    """e4m3fn's codes as e4m3fnuz."""


def best_packing(device: torch.device, dtype: torch.dtype) -> Packing:
    if not isinstance(library_for(device), GpuLibrary):
        return Packing()
    return Packing(True, dtype == torch.float8_e4m3fn and own_fp8(device) == torch.float8_e4m3fnuz)


def without_casting(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """What `Module._apply`'s function does to a tensor, apart from changing its dtype."""
    probe = fn(tensor.new_empty(0))  # This shows it without widening a weight to find out.
    return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)


def pack(weight: Tensor, packing: Packing) -> Tensor:
    """A packed copy of an FP8 [N, K]."""
    n, k = weight.shape
    if packing.halved:
        weight = fnuz.halved(weight)
    codes = weight.view(torch.uint8)
    if packing.in_rows:
        return F.pad(codes, (0, -k % PADDED_DEPTH)).contiguous().view(weight.dtype)
    bundles, steps = -(-n // PACK_ROWS), -(-k // PACK_DEPTH)
    if n % PACK_ROWS or k % PACK_DEPTH:
        codes = F.pad(codes, (0, -k % PACK_DEPTH, 0, -n % PACK_ROWS))
    blocks = codes.reshape(bundles, PACK_ROWS, steps, PACK_DEPTH).transpose(1, 2)
    return blocks.clone(memory_format=torch.contiguous_format).view(weight.dtype)


def unpack(packed: Tensor, packing: Packing, n: int, k: int) -> Tensor:
    """A contiguous [N, K] copy of a packed weight."""
    codes = packed.view(torch.uint8)
    if not packing.in_rows:
        codes = codes.transpose(1, 2).flatten(2).flatten(0, 1)
    weight = codes[:n, :k].clone(memory_format=torch.contiguous_format).view(packed.dtype)
    return fnuz.doubled(weight) if packing.halved else weight
