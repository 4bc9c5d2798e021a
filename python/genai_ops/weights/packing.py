"""Moves a weight into and out of a back end's layout. What is saved is always plain."""

from collections.abc import Callable

import torch
from torch import Tensor

from genai_ops.ops.linear import _pack_weight, _unpack_weight
from genai_ops.runtime.backends import LIBRARIES, usable_backend
from genai_ops.runtime.host import on_huge_pages
from genai_ops.weights.recipes import Format


def best_layout(device: torch.device, dtype: torch.dtype, k: int, row: Format) -> str:
    """A device with no back end gets the CPU's."""
    if isinstance(backend := usable_backend(device) or LIBRARIES["cpu"].loaded, str):
        raise RuntimeError(f"a weight cannot be packed: the cpu back end is unavailable: {backend}")
    return backend.layout_for(dtype, k, row.has_fp8_rows, row.is_mixed)


def _in_reach(tensor: Tensor) -> Tensor:
    """A layer can be moved to, and saved from, a device that has no back end."""
    stays = torch.compiler.is_compiling() or tensor.is_meta or usable_backend(tensor.device)
    return tensor if stays else tensor.cpu()


def _each_of(stack: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    first = function(stack[0])
    results = on_huge_pages(first.new_empty(len(stack), *first.shape))
    for index in range(len(stack)):
        results[index] = function(stack[index]) if index else first
    return results


def pack(codes: Tensor, layout: str) -> Tensor:
    """A packed copy of [N, K], or of each expert of [E, N, K]."""
    if codes.dim() == 3:
        return _each_of(codes, lambda each: pack(each, layout))
    return _pack_weight(_in_reach(codes).detach(), layout).to(codes.device)


def unpack(packed: Tensor, layout: str, n: int, k: int) -> Tensor:
    """A contiguous copy of what `pack` was given."""
    if packed.dim() % 2:  # One weight has two dimensions or four.
        return _each_of(packed, lambda each: unpack(each, layout, n, k))
    return _unpack_weight(_in_reach(packed), layout, n, k).to(packed.device)


def without_casting(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """What `Module._apply`'s function does to a tensor, apart from changing its dtype."""
    probe = fn(tensor.new_empty(0))  # This shows it without widening a weight to find out.
    return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)
