"""`accelerate`: finds a model's decoder blocks, and fuses those that it recognises."""

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

from genai_ops.nn.block_steps import Step, inputs_of, mlp_of, output_of
from genai_ops.nn.convert import say
from genai_ops.nn.fused_block import CALLS, PLAN, FusedBlock
from genai_ops.nn.known_blocks import plan_for
from genai_ops.runtime.extras import require_transformers_for

Model = TypeVar("Model", bound=nn.Module)
_STEPS = ("attention", "MLP")


class _Accelerated(FusedBlock):
    """A copy or a pickle names the block's own class, and is recognised anew."""

    def __reduce_ex__(self: Any, _: Any) -> tuple[Any, ...]:
        state = self.__getstate__()
        state = {name: each for name, each in state.items() if name not in (PLAN, CALLS)}
        return _new_block, (_own_class(self),), state

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        vars(self)[PLAN] = plan_for(self, _own_class(self))


@cache
def _accelerated_class(kind: type) -> Any:
    """It keeps the name, by which transformers finds a model's blocks."""
    names = {"__module__": kind.__module__, "_genai_ops_own_class": kind}
    return type(kind.__name__, (_Accelerated, kind), names)


def _own_class(block: nn.Module) -> type:
    return getattr(type(block), "_genai_ops_own_class", type(block))


def _new_block(kind: type) -> Any:
    """Pickled models hold this name."""
    return object.__new__(_accelerated_class(kind))


def _blocks(caller: str, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that transformers counts as a model's blocks, or that look like one."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a Module, not {type(model).__name__}")
    require_transformers_for(caller, model)
    listed = {
        name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()
    }
    for name, module in model.named_modules():
        if type(module).__name__ in listed or {"self_attn", "mlp"} <= module._modules.keys():
            yield name, module


def _obstacles(block: Any) -> dict[str, str]:
    """For each step, why it cannot be fused as the block is now, or ""."""
    if (plan := plan_for(block, _own_class(block))) is None:
        return dict.fromkeys(_STEPS, f"the code of {type(block).__name__} is not recognised")
    if "forward" in vars(block):
        return dict.fromkeys(_STEPS, "its forward has been replaced")
    first = next(block.parameters(), None)
    if first is not None and not first.is_cpu:
        return dict.fromkeys(_STEPS, f"it is on {first.device}, and only a CPU has fused kernels")
    dtype = torch.float32 if first is None else _dtype_of(block, first)
    attention, mlp = Step(dtype), Step(dtype)
    inputs_of(attention, block, plan)
    if not attention.obstacle:
        output_of(attention, block)
    mlp_of(mlp, block, plan)
    return {"attention": attention.obstacle, "MLP": mlp.obstacle}


def _dtype_of(block: Any, first: nn.Parameter) -> torch.dtype:
    return next(block.input_layernorm.parameters(), first).dtype


def _as_a_reason(obstacles: dict[str, str]) -> str:
    if len(set(obstacles.values())) == 1:
        return obstacles[_STEPS[0]]
    return "; ".join(f"in its {step}, {why}" for step, why in obstacles.items() if why)


def accelerate(model: Model) -> Model:
    """Fuse the steps of a transformers model's decoder blocks, in place. Returns the model.

    Q, K and V become one GEMM, and gate and up another. The RMS norms, quantizing, the rotary
    embedding, the gate and the residuals run inside the same two calls. No module or tensor is
    replaced, so state dicts, saving and adapters work as before.

    It changes only blocks whose code it recognises, and logs how many those are. `unfused_blocks`
    says why each of the others runs as it did.
    """
    whole = partly = count = 0
    for _, block in list(_blocks("accelerate", model)):
        clear = sum(not why for why in _obstacles(block).values())
        count, whole, partly = count + 1, whole + (clear == 2), partly + (clear == 1)
        # An adapter or a hook may be taken away later, so every recognised block gets a plan.
        plan = None if "forward" in vars(block) else plan_for(block, _own_class(block))
        if plan and plan.norm:
            block.__class__ = _accelerated_class(_own_class(block))
        if isinstance(block, _Accelerated):
            vars(block).update({PLAN: plan, CALLS: None})
    line = f"genai_ops: fused {whole} of {count} blocks" + f", and half of {partly}" * bool(partly)
    say(line + " (see genai_ops.unfused_blocks)" * (whole < count))
    return model


def unfused_blocks(model: nn.Module) -> dict[str, str]:
    """The name of each block that does not run wholly fused, and why."""
    reasons = {
        name: _as_a_reason(_obstacles(block))
        or ("" if vars(block).get(PLAN) else "nothing has called accelerate on it")
        for name, block in _blocks("unfused_blocks", model)
    }
    return {name: reason for name, reason in reasons.items() if reason}
