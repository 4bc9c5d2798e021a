"""The `forward` of a decoder block whose steps are fused.

The block keeps its modules, and each call checks them. So whatever changes a module takes effect at
once. A step that cannot be fused on this call runs through the modules.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from genai_ops.nn import sdpa
from genai_ops.nn.block_steps import Arguments, Plan, Step, inputs_of, is_a, mlp_of, output_of
from genai_ops.ops.decoder import _attention_inputs, _block_output
from genai_ops.ops.derivatives import is_differentiated
from genai_ops.runtime import core, eager
from genai_ops.runtime.backends import is_on_the_cpu_backend

PLAN, CALLS = "_genai_ops_plan", "_genai_ops_calls"
"""The attributes in which a block has its `Plan`, and the `Calls` that it last made."""
_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_IGNORED_BY_SDPA = frozenset(
    ("position_ids", "use_cache", "output_hidden_states", "return_dict", "sliding_window")
)


class Calls:
    """The two ops, and each step's arguments for them. None is a step that is not fused."""

    def __init__(self, block: Any, plan: Plan, dtype: torch.dtype) -> None:
        self.dtype, self.attention = dtype, block._modules["self_attn"]
        self.attention_inputs: Callable[..., Any] = _attention_inputs
        self.block_output: Callable[..., Tensor] = _block_output
        self.inputs = inputs_of(Step(dtype), block, plan)
        self.implementation = self.inputs and self.attention.config._attn_implementation
        self.output = self.inputs and output_of(Step(dtype), block)
        self.mlp = mlp_of(Step(dtype), block, plan)
        self.both: Arguments = ()
        if self.output and self.mlp:
            lists = (a + b for a, b in zip(self.output[2:5], self.mlp[2:5], strict=True))
            self.both = *self.mlp[:2], *lists, self.mlp[5]


class KeptCalls(Calls):
    """They go straight to the core, with tensors that it has read already."""

    def __init__(self, block: Any, plan: Plan, dtype: torch.dtype) -> None:
        super().__init__(block, plan, dtype)
        self.attention_inputs, self.block_output = core._attention_inputs, core._block_output
        # An MLP that is not fused may be hundreds of experts, whose insides do not matter.
        modules = [*block.children(), *self.attention.children()]
        modules += block.mlp.children() if is_a(block.mlp, plan.mlp) else ()
        tables = [vars(each)[name] for each in modules for name in _TABLES]
        tables += [vars(self.attention.config)] if self.inputs else ()
        self.snapshot = core.Snapshot(modules, [block._modules, *map(vars, modules), *tables])
        steps = self.inputs, self.output, self.mlp, self.both
        self.inputs, self.output, self.mlp, self.both = self._held(steps, {})

    def _held(self, value: Any, known: dict[int, Any]) -> Any:
        if isinstance(value, (list, tuple)):
            return tuple(self._held(each, known) for each in value)
        if isinstance(value, Tensor) and id(value) not in known:
            known[id(value)] = self.snapshot.hold(value)
        return known.get(id(value), value)


def _calls(block: Any, plan: Plan, x: Tensor, angles: tuple[Tensor, ...]) -> Calls:
    if torch.is_grad_enabled() or not eager.are_unobserved(x, *angles):
        return Calls(block, plan, x.dtype)
    kept = block.__dict__.get(CALLS)
    if kept is None or kept.dtype is not x.dtype or not kept.snapshot.is_current():
        kept = block.__dict__[CALLS] = KeptCalls(block, plan, x.dtype)
    return kept


def _attended(
    calls: Any, plan: Any, x: Tensor, angles: Any, mask: Any, cache: Any, options: dict[str, Any]
) -> Tensor | None:
    """What the output projection is to take, or None if the attention's inputs are not fused."""
    attention, (cos, sin), shape = calls.attention, angles, x.shape
    config = attention.config
    if (
        cos.dtype is not x.dtype
        or len(shape) != 3
        or cos.shape[1:] != (shape[1], attention.head_dim)  # Torch would broadcast it.
        or is_differentiated(x, cos, sin)
        or (attention._forward_hooks and options.get("output_attentions", config.output_attentions))
    ):
        return None
    q, k, v = calls.attention_inputs(x, *calls.inputs, cos, sin)
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx, kwargs=options)
    known = plan.attention
    attend = known.functions.get_interface(calls.implementation, known.eager)
    if attend is known.sdpa and not attention.training and options.keys() <= _IGNORED_BY_SDPA:
        if shape[1] == 1 and (mask is None or (mask.dim() == 4 and mask.shape[1] == 1)):
            return sdpa.for_one_token(q, k, v, mask, attention.scaling)
        if mask is None and attention.is_causal and sdpa.gains_from_bands(q, k):
            return sdpa.causal_in_bands(q, k, v, attention.scaling)
    dropout = attention.attention_dropout if attention.training else 0.0
    own = known.options(attention)
    return attend(
        attention, q, k, v, mask, dropout=dropout, scaling=attention.scaling, **own, **options
    )[0]


def _can_fuse(x: Tensor) -> bool:
    is_watched = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
    is_changed = torch.is_autocast_enabled("cpu") or eager.is_transformed()
    return is_on_the_cpu_backend(x) and not is_watched and not is_changed


class FusedBlock(nn.Module):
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
        x, angles, plan = hidden_states, position_embeddings, self.__dict__.get(PLAN)
        options["position_ids"], options["use_cache"] = position_ids, use_cache
        if plan is None or angles is None or "past_key_values" in options or not _can_fuse(x):
            given = {} if cache is None else {"cache": cache}
            return super().forward(
                x, attention_mask, position_embeddings=angles, **given, **options
            )

        calls, attended = _calls(self, plan, x, angles), None
        if calls.inputs:
            attended = _attended(calls, plan, x, angles, attention_mask, cache, options)
        if attended is None:
            options.update(attention_mask=attention_mask, position_embeddings=angles)
            x = x + self.self_attn(hidden_states=self.input_layernorm(x), cache=cache, **options)[0]
        elif not calls.output or attended.dtype is not x.dtype or is_differentiated(attended):
            x = x + self.self_attn.o_proj(attended.reshape(*x.shape[:-1], -1))
        elif calls.both:
            return calls.block_output(x, attended, *calls.both)
        else:
            x = calls.block_output(x, attended, *calls.output)
        if calls.mlp and x.dtype is calls.dtype and not is_differentiated(x):
            return calls.block_output(x, None, *calls.mlp)
        return x + self.mlp(self.post_attention_layernorm(x))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedBlock":
        vars(self).pop(CALLS, None)  # They would keep the old tensors alive.
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
