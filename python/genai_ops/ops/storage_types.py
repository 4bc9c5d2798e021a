"""Torch's types for FP4 codes and e8m0 scales, which it can store but do little else with."""

import torch
from torch import Tensor

from genai_ops.ops.registry import op

# Torch 2.6 has neither type, so there such tensors are plain bytes.
FP4_PAIRS: torch.dtype = getattr(torch, "float4_e2m1fn_x2", torch.uint8)
E8M0: torch.dtype = getattr(torch, "float8_e8m0fnu", torch.uint8)
_TYPES = tuple({FP4_PAIRS, E8M0} - {torch.uint8})


@op(lambda a: a.x.new_empty(a.x.shape, dtype=a.dtype), in_python=True)
def _copy_bytes(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of a one-byte tensor, as another one-byte type."""
    return x.view(torch.uint8).clone(memory_format=torch.contiguous_format).view(dtype)


def viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.view(dtype)`. Inductor cannot write C++ for these types, so a traced call copies."""
    if x.dtype == dtype:
        return x
    if torch.compiler.is_compiling() and (x.dtype in _TYPES or dtype in _TYPES):
        return _copy_bytes(x, dtype)
    return x.view(dtype)
