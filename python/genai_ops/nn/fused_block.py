"""The `forward` of a decoder block whose steps are fused.

The block keeps its modules, and each call reads their tensors afresh. So whatever changes a module
takes effect at once. A step that cannot be fused on this call runs through the modules.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from genai_ops.nn.linear import Fp8Linear, QuantizedLinear
from genai_ops.ops.decoder import _attention_inputs, _block_output
from genai_ops.ops.derivatives import is_differentiated
from genai_ops.ops.experts import PLAIN
from genai_ops.runtime.backends import is_on_the_cpu_backend
from genai_ops.weights.recipes import FORMATS

PLAN = "_genai_ops_plan"
"""The attribute in which a block has its `Plan`."""
_RECORDER = "transformers.utils.output_capturing"
_NO_PARTS = (None,) * 6


class Attention(NamedTuple):
    """What is known of the code of a block's attention."""

    kind: type
    has_head_norms: bool
    options: Callable[[Any], dict[str, Any]]
    """What it passes to the attention function, besides what all do."""
    functions: Any
    eager: Callable[..., Any]


class Plan(NamedTuple):
    """The classes whose code has been recognised. None stands for one that was not."""

    norm: type | None
    attention: Attention | None
    mlp: type | None
    activations: dict[type, str]


class Step:
    """The weights of one op's call, as ops/decoder.py lists them; or why it cannot be made."""

    __slots__ = ("dtype", "forms", "obstacle", "parts", "sizes")

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.obstacle = dtype, ""
        self.parts: list[Tensor | None] = []
        self.sizes: list[int] = []
        self.forms: list[str] = []

    def module(self, owner: nn.Module, name: str, kind: type | None) -> Any:
        """The child, if the step can do without calling it."""
        child: Any = owner._modules[name]
        if type(child) is not kind:
            self.obstacle = f"{name} is a {type(child).__name__}"
        elif child._forward_hooks or child._forward_pre_hooks or "forward" in child.__dict__:
            self.obstacle = f"{name} has hooks"
        else:
            return child
        return None

    def norm(self, owner: nn.Module, name: str, kind: type | None) -> tuple[Any, float]:
        """Its weight and its epsilon."""
        if (norm := self.module(owner, name, kind)) is None:
            return None, 0.0
        weight = norm._parameters["weight"]
        if weight.dtype is not self.dtype:
            self.obstacle = f"{name} is in {weight.dtype}, and its input in {self.dtype}"
        return weight, float(norm.variance_epsilon)

    def add(self, owner: nn.Module, name: str) -> None:
        kind = type(owner._modules[name])
        if kind is nn.Linear:
            self._add_floats(name, self.module(owner, name, kind))
        elif layer := self.module(owner, name, kind if kind is Fp8Linear else QuantizedLinear):
            self._add_codes(name, layer)

    def _add_floats(self, name: str, layer: Any) -> None:
        if layer is None:
            return
        weight = layer._parameters["weight"]
        if weight.dtype is not torch.bfloat16 or self.dtype is not torch.bfloat16:
            self.obstacle = f"{name} is neither quantized nor in bf16"
        elif type(weight) is not nn.Parameter and not torch.compiler.is_compiling():
            self.obstacle = f"{name} has a {type(weight).__name__} for its weight"
        self.parts += (weight, *_NO_PARTS, layer._parameters["bias"])
        self.sizes += (layer.out_features, layer.in_features, 0)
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
                self.obstacle = f"{name} has blocks of {layer.block_size}"
            elif fixed is None and row.block[0] == 0:
                self.obstacle = f"{name} needs one scale for all of its input"
        if (fixed is not None or cap is not None) and not row.quantizes_input:
            self.obstacle = f"{name} has an input scale, and its recipe has none"
        self.parts += (fixed, cap, layer._parameters["bias"])
        self.sizes += (layer.out_features, layer.in_features, 1 if activations == "int8" else 0)
        self.forms += (layer.recipe, layer._layout)

    def is_clear(self, *inputs: Tensor | None) -> bool:
        return not self.obstacle and not is_differentiated(*inputs, *self.parts)


def inputs_step(block: Any, plan: Plan, dtype: torch.dtype) -> tuple[Step, tuple[Any, ...]]:
    """From the block's input to its rotated queries and keys, and its values; with its norms."""
    step, attention = Step(dtype), block._modules["self_attn"]
    norm = step.norm(block, "input_layernorm", plan.norm)
    if plan.attention is None or type(attention) is not plan.attention.kind:
        step.obstacle = f"self_attn is a {type(attention).__name__}"
        return step, ()
    # Once transformers has recorded any output, it leaves its hooks, which are idle after that.
    hooks = attention._forward_hooks
    is_hooked = hooks and any(each.__module__ != _RECORDER for each in hooks.values())
    if is_hooked or attention._forward_pre_hooks or "forward" in attention.__dict__:
        step.obstacle = "self_attn has hooks"
    for name in ("q_proj", "k_proj", "v_proj"):
        step.add(attention, name)
    if not plan.attention.has_head_norms:
        return step, (*norm, None, None, 0.0)
    q_norm, epsilon = step.norm(attention, "q_norm", plan.norm)
    k_norm, k_epsilon = step.norm(attention, "k_norm", plan.norm)
    if epsilon != k_epsilon and not step.obstacle:
        step.obstacle = "q_norm and k_norm differ in epsilon"
    return step, (*norm, q_norm, k_norm, epsilon)


def mlp_step(block: Any, plan: Plan, dtype: torch.dtype) -> tuple[Step, tuple[Any, ...]]:
    """With its norm and its activation."""
    step = Step(dtype)
    norm = step.norm(block, "post_attention_layernorm", plan.norm)
    if (mlp := step.module(block, "mlp", plan.mlp)) is None:
        return step, ()
    kind = type(mlp._modules.get("act_fn", mlp.act_fn))
    if kind not in plan.activations:
        step.obstacle = f"act_fn is a {kind.__name__}"
        return step, ()
    step.module(mlp, "act_fn", kind)
    for name in ("gate_proj", "up_proj", "down_proj"):
        step.add(mlp, name)
    return step, (*norm, plan.activations[kind])


def _attended(
    block: Any, plan: Plan, x: Tensor, angles: Any, mask: Any, cache: Any, options: dict[str, Any]
) -> Tensor | None:
    """What the output projection is to take, or None if the attention's inputs are not fused."""
    step, norms = inputs_step(block, plan, x.dtype)
    if step.obstacle or plan.attention is None or angles is None or x.dim() != 3:
        return None
    attention, (cos, sin) = block._modules["self_attn"], angles
    norm, epsilon, q_norm, k_norm, head_epsilon = norms
    if cos.dtype is not x.dtype or not step.is_clear(x, cos, sin, norm, q_norm, k_norm):
        return None
    config, size = attention.config, attention.head_dim
    if attention._forward_hooks and options.get("output_attentions", config.output_attentions):
        return None
    if cos.shape[1:] != (x.shape[1], size):  # Torch would broadcast it.
        return None
    weights = step.parts, step.sizes, step.forms
    q, k, v = _attention_inputs(
        x, norm, epsilon, *weights, size, q_norm, k_norm, head_epsilon, cos, sin
    )
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx, kwargs=options)
    attend = plan.attention.functions.get_interface(
        config._attn_implementation, plan.attention.eager
    )
    dropout = attention.attention_dropout if attention.training else 0.0
    own = plan.attention.options(attention)
    return attend(
        attention, q, k, v, mask, dropout=dropout, scaling=attention.scaling, **own, **options
    )[0]


def _can_fuse(x: Tensor) -> bool:
    is_watched = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
    return is_on_the_cpu_backend(x) and not is_watched and not torch.is_autocast_enabled("cpu")


class FusedBlock:
    """Goes before the block's own class."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = False,
        position_embeddings: Any = None,
        **options: Any,
    ) -> Tensor:
        x, plan = hidden_states, self.__dict__.get(PLAN)
        options["position_ids"], options["use_cache"] = position_ids, use_cache
        if plan is None or "past_key_values" in options or not _can_fuse(x):
            given = {} if cache is None else {"cache": cache}
            return super().forward(  # type: ignore[misc]
                x, attention_mask, position_embeddings=position_embeddings, **given, **options
            )

        output = Step(x.dtype)
        attended = _attended(self, plan, x, position_embeddings, attention_mask, cache, options)
        if attended is None:
            options.update(attention_mask=attention_mask, position_embeddings=position_embeddings)
            x = x + self.self_attn(hidden_states=self.input_layernorm(x), cache=cache, **options)[0]
        else:
            output.add(self._modules["self_attn"], "o_proj")
            if attended.dtype is not x.dtype or not output.is_clear(attended):
                x = x + self.self_attn.o_proj(attended.reshape(*x.shape[:-1], -1))
                attended, output = None, Step(x.dtype)

        mlp, rest = mlp_step(self, plan, x.dtype)
        if not mlp.obstacle and mlp.is_clear(x, rest[0]):
            weights = output.parts + mlp.parts, output.sizes + mlp.sizes, output.forms + mlp.forms
            return _block_output(x, attended, rest[0], rest[1], *weights, rest[2])
        if attended is not None:
            x = _block_output(x, attended, None, 0.0, output.parts, output.sizes, output.forms, "")
        return x + self.mlp(self.post_attention_layernorm(x))
