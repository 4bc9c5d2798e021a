"""Gathers what the fused ops take from a decoder block's modules, or says why they cannot run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from genai_ops.nn.floats import has_hooks
from genai_ops.nn.linear import Fp8Linear, QuantizedLinear
from genai_ops.ops.derivatives import is_differentiated
from genai_ops.ops.experts import PLAIN
from genai_ops.weights.recipes import FORMATS

_RECORDER = "transformers.utils.output_capturing"
_NO_PARTS = (None,) * 6
Arguments = tuple[Any, ...]


class Attention(NamedTuple):
    """What is known of the code of a block's attention."""

    kind: type
    has_head_norms: bool
    options: Callable[[Any], dict[str, Any]]
    """What it passes to the attention function, besides what all do."""
    functions: Any
    eager: Callable[..., Any]
    sdpa: Callable[..., Any]
    """Transformers' own function for "sdpa"."""


class Plan(NamedTuple):
    """The classes whose code has been recognised. None stands for one that was not."""

    norm: type | None
    attention: Attention | None
    mlp: type | None
    activations: dict[type, str]


def is_a(module: nn.Module, kind: type | None) -> bool:
    """A subclass may have other code."""
    return type(module) is kind


class Step:
    """The weights of one op's call, as ops/decoder.py lists them; or why it cannot be made."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.obstacle = dtype, ""
        self.parts: list[Tensor | None] = []
        self.sizes: list[int] = []
        self.forms: list[str] = []

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def module(self, owner: nn.Module, name: str, kind: type | None, *parameters: str) -> Any:
        """The child, if the step can do without calling it."""
        child: Any = owner._modules[name]
        if not is_a(child, kind):
            self.refuse(f"{name} is a {type(child).__name__}")
        elif has_hooks(child):
            self.refuse(f"{name} has hooks")
        elif not all(each in child._parameters for each in parameters):
            self.refuse(f"{name} does not hold {' and '.join(parameters)} as parameters")
        else:
            return child
        return None

    def norm(self, owner: nn.Module, name: str, kind: type | None) -> tuple[Any, float]:
        """Its weight and its epsilon."""
        if (norm := self.module(owner, name, kind, "weight")) is None:
            return None, 0.0
        weight = norm._parameters["weight"]
        if weight.dtype is not self.dtype:
            self.refuse(f"{name} is in {weight.dtype}, and its input in {self.dtype}")
        return weight, float(norm.variance_epsilon)

    def add(self, owner: nn.Module, name: str) -> None:
        kind = type(owner._modules[name])
        if kind is nn.Linear:
            self._add_floats(name, self.module(owner, name, kind, "weight", "bias"))
        elif layer := self.module(
            owner, name, kind if kind is Fp8Linear else QuantizedLinear, "bias"
        ):
            self._add_codes(name, layer)

    def _add_floats(self, name: str, layer: Any) -> None:
        if layer is None:
            return
        weight = layer._parameters["weight"]
        if weight.dtype is not torch.bfloat16 or self.dtype is not torch.bfloat16:
            self.refuse(f"{name} is neither quantized nor in bf16")
        elif type(weight) is not nn.Parameter and not torch.compiler.is_compiling():
            self.refuse(f"{name} has a {type(weight).__name__} for its weight")
        self.parts += (weight, *_NO_PARTS, layer._parameters["bias"])
        self.sizes += (weight.shape[0], weight.shape[-1], 0)
        self.forms += (PLAIN, "")

    def _add_codes(self, name: str, layer: Any) -> None:
        held, row, activations = layer._buffers, layer._format, layer.activations
        fixed, cap = held["input_scale"], held["input_scale_ub"]
        self.parts.append(held["packed_weight"])
        if row.is_mixed:
            self.parts += (held["packed_scale"], held["packed_zero_point"])
            self.parts += (held["factor"], held["order"])
        else:
            self.parts += (held["weight_scale"], None, None, None)
            if row is not FORMATS[layer.recipe]:
                self.refuse(f"{name} has blocks of {layer.block_size}")
            elif layer._weight_dtype is not row.element:
                self.refuse(f"{name} holds {layer._weight_dtype}")
            elif fixed is None and row.block[0] == 0:
                self.refuse(f"{name} needs one scale for all of its input")
        if (fixed is not None or cap is not None) and not row.quantizes_input:
            self.refuse(f"{name} has an input scale, and its recipe has none")
        self.parts += (fixed, cap, layer._parameters["bias"])
        self.sizes += (layer.out_features, layer.in_features, 1 if activations == "int8" else 0)
        self.forms += (layer.recipe, layer._layout)

    def arguments(self, norm: Arguments, *rest: Any) -> Arguments | None:
        """None if there is an obstacle, or if one of its tensors needs a gradient."""
        learns = is_differentiated(*self.parts, norm[0], *(x for x in rest if torch.is_tensor(x)))
        if self.obstacle or learns:
            return None
        return *norm, self.parts, self.sizes, self.forms, *rest


def inputs_of(step: Step, block: Any, plan: Plan) -> Arguments | None:
    """Those of `_attention_inputs`, between the hidden states and the angles."""
    attention = block._modules["self_attn"]
    norm = step.norm(block, "input_layernorm", plan.norm)
    if plan.attention is None or not is_a(attention, plan.attention.kind):
        step.refuse(f"self_attn is a {type(attention).__name__}")
        return None
    # Once transformers has recorded any output, it leaves its hooks, which are idle after that.
    is_hooked = any(each.__module__ != _RECORDER for each in attention._forward_hooks.values())
    if is_hooked or attention._forward_pre_hooks or "forward" in attention.__dict__:
        step.refuse("self_attn has hooks")
    for name in ("q_proj", "k_proj", "v_proj"):
        step.add(attention, name)
    if not plan.attention.has_head_norms:
        return step.arguments(norm, attention.head_dim, None, None, 0.0)
    q_norm, epsilon = step.norm(attention, "q_norm", plan.norm)
    k_norm, k_epsilon = step.norm(attention, "k_norm", plan.norm)
    if epsilon != k_epsilon:
        step.refuse("q_norm and k_norm differ in epsilon")
    return step.arguments(norm, attention.head_dim, q_norm, k_norm, epsilon)


def output_of(step: Step, block: Any) -> Arguments | None:
    """Those of `_block_output` after `attended`, for the output projection alone."""
    step.add(block._modules["self_attn"], "o_proj")
    return step.arguments((None, 0.0), "")


def mlp_of(step: Step, block: Any, plan: Plan) -> Arguments | None:
    """The same for the MLP alone."""
    norm = step.norm(block, "post_attention_layernorm", plan.norm)
    if (mlp := step.module(block, "mlp", plan.mlp)) is None:
        return None
    kind = type(mlp.act_fn)
    if kind not in plan.activations:
        step.refuse(f"act_fn is a {kind.__name__}")
        return None
    step.module(mlp, "act_fn", kind)
    for name in ("gate_proj", "up_proj", "down_proj"):
        step.add(mlp, name)
    return step.arguments(norm, plan.activations[kind])
