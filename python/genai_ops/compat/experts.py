"""`fused_moe` as one of transformers' implementations of float experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from genai_ops.compat.imports import when_imported
from genai_ops.nn.expert_kinds import kind_of, recognized
from genai_ops.ops.experts import Stack, fused, in_steps

NAME = "genai_ops"
_CALLER, _PLAN = f"experts_implementation={NAME!r}", "_genai_ops_plan"


def offer_experts() -> None:
    when_imported("transformers.integrations.moe", _register)


def _register(moe: Any) -> None:
    if hasattr(moe, "ExpertsInterface"):
        # As a decorator, it would add a second to our own import.
        torch.compiler.assume_constant_result(_plan)
        moe.ExpertsInterface.register(NAME, experts_forward)


def _plan(experts: Any) -> bool:
    """It runs for real under a tracer too. A transposed weight is laid out along K, in place."""
    if not (kind := kind_of(experts)):
        raise TypeError(f"{_CALLER}: {type(experts).__name__} has weights of an unknown kind")
    with _disable_current_modes():
        for name in kind.stacks if kind.is_transposed else ():
            if type(weight := getattr(experts, name)) in (Tensor, nn.Parameter):
                with torch.inference_mode(weight.is_inference()):
                    weight.data = weight.data.mT.contiguous().mT
        activate = partial(kind.activate, type(experts), experts)
        vars(experts)[_PLAN] = kind, recognized(experts, activate, 1 + kind.has_gate)
    return True


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not hasattr(experts, _PLAN):
        _plan(experts)
    (kind, activation), stacks = getattr(experts, _PLAN), []
    for name in kind.stacks:
        own = [Stack.of_floats(each) for each in kind.split(name, getattr(experts, name))]
        if kind.has_bias:
            biases = kind.split(name, getattr(experts, f"{name}_bias"))
            own = [each.with_bias(bias) for each, bias in zip(own, biases, strict=True)]
        stacks += own
    given = hidden_states, top_k_index, top_k_weights, stacks[:-1], stacks[-1]
    if activation and not experts.has_post_expert_norm:
        return fused(_CALLER, *given, activation, has_idle_index=True)
    norm = experts._apply_post_expert_norm if experts.has_post_expert_norm else None
    return in_steps(_CALLER, *given, partial(kind.activate, type(experts), experts), False, norm)
