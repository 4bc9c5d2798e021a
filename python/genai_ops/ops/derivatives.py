"""Makes each op's derivative right, or an error.

Without an autograd kernel, torch takes a derivative for zero. The error for a gradient waits for
the backward pass, since inference outside `no_grad` never asks for one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

Gradients = dict[str, Callable[[Any, Tensor], Tensor]]
"""For an argument's name, its gradient: from a call's arguments, and the result's gradient."""


# An op, so that torch.compile can trace a backward pass that may never run. Torch 2.6 cannot infer
# this schema.
@torch.library.custom_op(
    "genai_ops::no_gradient",
    mutates_args=(),
    schema="(Tensor after, SymInt[] shape, ScalarType dtype, str message) -> Tensor",
)
def _no_gradient(after: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    raise NotImplementedError(message)


_no_gradient.register_fake(lambda after, shape, dtype, _: after.new_empty(shape, dtype=dtype))


def is_differentiated(*tensors: Tensor | None) -> bool:
    """Whether autograd follows any of these, backwards or forwards."""
    return forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    )


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> Any:
        ctx.call, ctx.forms = call, [(each.shape, each.dtype) for each in tensors]
        ctx.save_for_backward(*(tensors[call.labels.index(name)] for name in call.saved))
        result = call.run()
        del call.run  # It holds every argument.
        leaves, call.structure = pytree.tree_flatten(result)
        return tuple(leaves)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        call = ctx.call
        arguments = SimpleNamespace(
            **call.constants, **dict(zip(call.saved, ctx.saved_tensors, strict=True))
        )

        def of(label: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
            if label in call.gradients:
                return call.gradients[label](arguments, gradients[0]).to(dtype)
            message = (
                f"{call.name} has no gradient with respect to {label}; "
                "detach that, or call it under torch.no_grad()"
            )
            return _no_gradient(gradients[0], shape, dtype, message)

        each = zip(call.labels, ctx.forms, ctx.needs_input_grad[1:], strict=True)
        return None, *(of(label, *form) if is_wanted else None for label, form, is_wanted in each)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor) -> Any:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        return vars(call).pop("run")()  # It holds every argument.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        needs = ctx.needs_input_grad[1:]
        pairs = zip(ctx.saved_tensors, needs, strict=True)
        tensors = [each.detach().requires_grad_(is_wanted) for each, is_wanted in pairs]
        arguments = pytree.tree_map_only(_Place, lambda at: tensors[at.index], ctx.call.arguments)
        with torch.enable_grad():
            result = ctx.call.rule(SimpleNamespace(**arguments))
        wanted = [each for each in tensors if each.requires_grad]
        found = iter(torch.autograd.grad(result, wanted, gradient, allow_unused=True))
        return None, *(next(found) if is_wanted else None for is_wanted in needs)


@dataclass
class _Place:
    """Among a call's arguments, in place of one of its saved tensors."""

    index: int


def refuse_tangents(name: str, tensors: dict[str, Tensor]) -> None:
    for label, tensor in tensors.items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has no forward-mode derivative, which {label} needs")


def _needs_recording(name: str, tensors: dict[str, Tensor]) -> bool:
    refuse_tangents(name, tensors)
    if not torch.is_grad_enabled() or not any(each.requires_grad for each in tensors.values()):
        return False
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(f"{name} has no derivative under torch.func; use torch.autograd")
    return True


def recomputing(
    name: str,
    run: Callable[[], Tensor],
    tensors: dict[str, Tensor],
    rule: Callable[[Any], Tensor],
    arguments: dict[str, Any],
) -> Tensor:
    """The result of `run`, whose backward pass runs `rule` on `arguments`, and goes through it."""
    if not _needs_recording(name, tensors):
        return run()
    places = count()
    arguments = pytree.tree_map_only(Tensor, lambda _: _Place(next(places)), arguments)
    call = SimpleNamespace(run=run, rule=rule, arguments=arguments)
    return _Recomputed.apply(call, *tensors.values())  # type: ignore[no-untyped-call]


def recorded(
    name: str,
    run: Callable[[], Any],
    tensors: dict[str, Tensor],
    gradients: Gradients | None = None,
    arguments: dict[str, Any] | None = None,
) -> Any:
    """The result of `run`, as a function of `tensors` for autograd.

    `gradients` see `arguments`, except the tensors that they are for, which are then not kept.
    """
    if not _needs_recording(name, tensors):
        return run()
    call = SimpleNamespace(name=name, run=run, labels=list(tensors), gradients=gradients or {})
    call.saved = [label for label in tensors if gradients and label not in gradients]
    call.constants = {key: value for key, value in (arguments or {}).items() if key not in tensors}
    leaves = _Call.apply(call, *tensors.values())  # type: ignore[no-untyped-call]
    return pytree.tree_unflatten(leaves, call.structure)


def without_a_gradient(name: str, result: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    """`result`, or if autograd follows `tensors`, an alias of it whose backward pass raises."""
    if not is_differentiated(*tensors.values()):
        return result
    return recorded(name, result.detach, tensors)
