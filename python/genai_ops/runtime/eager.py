"""Tells when a call can skip torch's dispatcher, which costs as much as a small layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def _probe(owner: Any, name: str) -> Callable[[], object]:
    """Should a torch release drop one of these private functions, every call is dispatched."""
    return getattr(owner, name, lambda: True)


_in_dispatch_mode = _probe(torch._C, "_len_torch_dispatch_stack")
_in_function_mode = _probe(torch._C, "_is_torch_function_mode_enabled")
_in_transform = _probe(torch._C, "_are_functorch_transforms_active")
_in_jit_trace = _probe(torch._C, "_is_tracing")


def are_plain_buffers(tensors: Sequence[Tensor | None]) -> bool:
    """Whether none of a module's own tensors is a subclass, or needs a gradient."""
    for each in tensors:
        if each is not None and (
            type(each) not in PLAIN_TYPES or (each.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return True


def is_transformed() -> bool:
    """Whether `torch.func` or `torch.jit.trace` is at work."""
    return not is_dynamo_compiling() and bool(_in_transform() or _in_jit_trace())


def are_unobserved(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing but hand these tensors to our kernel."""
    if is_dynamo_compiling() or _in_dispatch_mode() or _in_function_mode():
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) is not Tensor or not (tensor.is_cpu or tensor.is_cuda):
            return False
        if tensor.requires_grad or tensor.is_neg() or tensor.is_nested:
            return False
    return not (
        _in_transform()
        or _in_jit_trace()
        or forward_ad._current_level >= 0
        or getattr(profiler, "_is_profiler_enabled", True)
    )
