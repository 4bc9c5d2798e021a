"""Tells when a call can skip torch's dispatcher, which costs as much as a small layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _probe(owner: Any, name: str) -> Callable[[], object]:
    """Should a torch release drop one of these private functions, every call is dispatched."""
    return getattr(owner, name, lambda: True)


_in_dispatch_mode = _probe(torch._C, "_len_torch_dispatch_stack")
_in_function_mode = _probe(torch._C, "_is_torch_function_mode_enabled")
_in_transform = _probe(torch._C, "_are_functorch_transforms_active")
_in_jit_trace = _probe(torch._C, "_is_tracing")
_in_profiler = _probe(torch.autograd, "_profiler_enabled")


def is_unobserved(input: Tensor, weight: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing but hand these CPU tensors to the kernel."""
    return (
        not torch.compiler.is_compiling()
        and type(input) is Tensor
        and type(weight) is Tensor
        and input.is_cpu
        and not (input.requires_grad or input.is_neg() or input.is_nested)
        and not (_in_dispatch_mode() or _in_function_mode() or _in_transform())
        and not (_in_jit_trace() or _in_profiler())
    )
