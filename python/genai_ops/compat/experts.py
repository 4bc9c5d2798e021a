"""`fused_moe` as one of transformers' implementations of float experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from genai_ops.compat.imports import when_imported
from genai_ops.nn.expert_kinds import kind_of, recognized
from genai_ops.ops.experts import Stack, fused, in_steps

NAME = "genai_ops"
_CALLER, _PLAN = f"experts_implementation={NAME!r}", "_genai_ops_plan"


def offer_experts() -> None:
    when_imported("transformers.integrations.moe", _register)


def _register(moe: Any) -> None:
    if hasattr(moe, "ExpertsInterface"):
        moe.ExpertsInterface.register(NAME, experts_forward)


def _planned(experts: Any) -> tuple[Any, Any]:
    """On the first call, a transposed weight is laid out along K. It keeps its shape and values."""
    if _PLAN not in vars(experts):
        if not (kind := kind_of(experts)):
            raise TypeError(f"{_CALLER}: {type(experts).__name__} has weights of an unknown kind")
        for name in kind.stacks if kind.is_transposed else ():
            weight = getattr(experts, name)
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.mT.contiguous().mT
        vars(experts)[_PLAN] = (
            kind,
            recognized(experts, partial(kind.activate, type(experts), experts), 1 + kind.has_gate),
        )
    return vars(experts)[_PLAN]


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    (kind, activation), stacks = _planned(experts), []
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
