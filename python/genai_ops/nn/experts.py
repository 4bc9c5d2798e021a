"""A mixture of experts with quantized weights, in place of a transformers model's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from genai_ops.nn.expert_kinds import PROJECTIONS as PROJECTIONS
from genai_ops.nn.expert_kinds import Kind, kind_of, recognized
from genai_ops.nn.expert_kinds import is_fused_experts as is_fused_experts
from genai_ops.nn.expert_weights import ExpertWeights
from genai_ops.nn.expert_weights import Projection as Projection
from genai_ops.nn.expert_weights import recipe_for_experts as recipe_for_experts
from genai_ops.nn.packed import REFUSED
from genai_ops.ops.experts import Activation, fused, in_steps
from genai_ops.runtime import loading
from genai_ops.runtime.tensors import require_dense
from genai_ops.weights.checks import check_weight
from genai_ops.weights.recipes import (
    ALL_RECIPES,
    FORMATS,
    RECIPES,
    check_activations,
    check_recipe,
    quantize_weight,
    why_unfit,
)

Experts = TypeVar("Experts", bound="QuantizedExperts")


def float_projections(gate_up_proj: Tensor, down_proj: Tensor) -> tuple[Tensor, ...]:
    """[experts, N, K] each, in the order of PROJECTIONS."""
    return *Kind().split("gate_up_proj", gate_up_proj.detach()), down_proj.detach()


def why_experts_are_unfit(recipe: str, experts: Any) -> str:
    """Why float experts of these sizes cannot take the recipe, or ""."""
    kind = kind_of(experts)
    assert kind
    for stack in kind.stacks:
        if reason := why_unfit(recipe, kind.shape_of(stack, getattr(experts, stack).shape)[1]):
            return f"{stack}'s {reason}"
    return ""


class QuantizedExperts(nn.Module):
    """Stands in for the experts of a transformers model, as one `fused_moe` call.

    Make one with `from_float`. It holds an `ExpertWeights` for each of `gate_proj`, if there is a
    gate, `up_proj` and `down_proj`.
    """

    gate_proj: ExpertWeights
    up_proj: ExpertWeights
    down_proj: ExpertWeights
    kind = Kind()
    """That of the float experts."""
    float_type: Any = None
    """Their class, if it has its own gate or a norm. Its methods then run on this module."""
    has_post_expert_norm = False
    _activation: Activation | None
    _recipes, _weights_type = ALL_RECIPES, ExpertWeights

    def __init__(
        self, projections: Iterable[ExpertWeights], act_fn: Callable[[Tensor], Tensor] | None
    ) -> None:
        """With two projections, there is no gate."""
        super().__init__()
        projections = list(projections)
        self.kind = Kind(has_gate=len(projections) != 2)
        for name, projection in zip(self._names, projections, strict=True):
            self.add_module(name, projection)
        self.num_experts, self.act_fn = self.down_proj.num_experts, act_fn

    @classmethod
    def from_float(
        cls: type[Experts], experts: Any, recipe: str = "rowwise", activations: str | None = None
    ) -> Experts:
        """Any FP8 recipe but "groupwise" gives "rowwise". `experts` is left as it was."""
        caller = f"{cls.__name__}.from_float"
        check_recipe(caller, recipe, cls._recipes)
        check_activations(caller, recipe, activations)
        if not isinstance(experts, nn.Module) or not (kind := kind_of(experts)):
            raise TypeError(
                f"{caller}: experts is a {type(experts).__name__}, but must be the experts of a "
                "transformers model, on its interface for experts"
            )
        if reason := why_experts_are_unfit(recipe, experts):
            raise ValueError(f"{caller}: {reason}")
        stacks = {name: getattr(experts, name) for name in kind.stacks}
        layer = cls._in_place_of(experts, cls._quantized(kind, recipe, stacks).values())
        for projection in layer.projections() if FORMATS[recipe].bits == 4 else ():
            projection.activations = activations
        return layer

    @classmethod
    def _quantized(
        cls, kind: Kind, recipe: str, stacks: dict[str, Tensor]
    ) -> dict[str, ExpertWeights]:
        projections, recipe = {}, recipe_for_experts(recipe)
        for stack, names in kind.stacks.items():
            check_weight(cls.__name__, stack, floats := stacks[stack].detach())
            for name, part in zip(names, kind.split(stack, floats), strict=True):
                weights = (quantize_weight(recipe, each.contiguous()) for each in part)
                projections[name] = cls._weights_type(len(part), weights)
        return projections

    @classmethod
    def _in_place_of(
        cls: type[Experts], floats: Any, projections: Iterable[ExpertWeights]
    ) -> Experts:
        """With the biases, the activation and any norm of `floats`."""
        layer, kind = cls(projections, getattr(floats, "act_fn", None)), kind_of(floats)
        assert kind
        layer.kind = kind
        for stack, names in kind.stacks.items() if kind.has_bias else ():
            bias = getattr(floats, f"{stack}_bias").detach()
            parts = kind.split(stack, bias.to_local() if hasattr(bias, "placements") else bias)
            for name, part in zip(names, parts, strict=True):
                getattr(layer, name)._finished(part, None)
        gate = getattr(type(floats), "_apply_gate", None)
        is_usual = gate is None or gate.__name__ == "_default_apply_gate"
        if not is_usual or getattr(floats, "has_post_expert_norm", False):
            layer.float_type, layer._modules = type(floats), layer._modules | floats._modules
            settings = (each for each in vars(floats).items() if each[0][0] != "_")
            vars(layer).update(
                (name, value)
                for name, value in settings
                if isinstance(value, int | float | None) and name != "num_experts"
            )
            layer._recognize()
        return layer.train(floats.training)

    @property
    def _names(self) -> tuple[str, ...]:
        return PROJECTIONS if self.kind.has_gate else PROJECTIONS[1:]

    def projections(self) -> list[ExpertWeights]:
        return [self._modules[name] for name in self._names]  # type: ignore[misc]

    def _activate(self, *products: Tensor) -> Tensor:
        return self.kind.activate(self.float_type, self, *products)

    def _normalize(self, rows: Tensor, experts: Tensor) -> Tensor:
        return self.float_type._apply_post_expert_norm(self, rows, experts)

    def _recognize(self) -> None:
        self._activation = recognized(self, self._activate, len(self._names) - 1)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "act_fn" or name.endswith(("limit", "alpha")):
            self._recognize()

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._recognize()

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        weights_first: bool = False,
    ) -> Tensor:
        """The index `num_experts` stands for no expert."""
        caller, projections = self._caller, self.projections()
        *first, down = [each._operands() for each in projections]
        given, activation = (hidden_states, top_k_index, top_k_weights), self._activation
        is_alike = first[0][1:] == first[-1][1:] and (
            projections[0].block_size == projections[-2].block_size
        )
        if activation is not None and is_alike and not self.has_post_expert_norm:
            return fused(caller, *given, first, down, activation, weights_first, None, True)
        for name, tensor in zip(("x", "topk_ids", "topk_weights"), given, strict=True):
            require_dense(caller, name, tensor)
        norm = self._normalize if self.has_post_expert_norm else None
        return in_steps(caller, *given, first, down, self._activate, weights_first, norm)

    @property
    def _caller(self) -> str:
        return "Fp8Experts" if isinstance(self, Fp8Experts) else "QuantizedExperts"

    def extra_repr(self) -> str:
        is_fused = self._activation and not self.has_post_expert_norm
        return f"activation={self._activation.name!r}" if is_fused else "not fused"  # type: ignore[union-attr]

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Torch loads the projections next, from what this leaves in `state_dict`."""
        _, missing_keys, _, error_msgs = rest
        names = self.kind.parameters
        has_floats = all(prefix + name in state_dict for name in names)
        floats = {name: state_dict.pop(prefix + name) for name in names if has_floats}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        assign = local_metadata.get("assign_to_params_buffers", False)
        projections = {f"{prefix}{name}.": getattr(self, name) for name in self._names}
        try:
            if floats:
                state_dict |= self._state_of_floats(prefix, floats)
            for home, projection in projections.items():
                checked = projection._checked(state_dict, home, assign)
                state_dict |= {home + name: value for name, value in checked.items()}
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
        else:
            wanted = (home + key for home, each in projections.items() for key in each._keys)
            missing = [key for key in wanted if key not in state_dict]
            if not missing or not loading.is_strict():
                return
            missing_keys += missing
        state_dict |= {home + "weight": REFUSED for home in projections}

    def _state_of_floats(self, prefix: str, floats: dict[str, Any]) -> dict[str, Any]:
        """Float experts are quantized as they load."""
        kind, state = self.kind, dict[str, Any]()
        for stack, names in kind.stacks.items():
            held = getattr(self, names[0])
            shape = self.num_experts, held.out_features, held.in_features
            like = kind.joined([torch.empty(shape, device="meta")] * len(names))
            loading.check_tensor(prefix + stack, floats[stack], like.shape, like, True)
            if kind.has_bias:
                key, sizes = f"{stack}_bias", (shape[0], len(names) * shape[1])
                loading.check_tensor(prefix + key, floats[key], sizes, like, True)
                for name, bias in zip(names, kind.split(stack, floats[key]), strict=True):
                    state[f"{prefix}{name}.bias"] = bias
        for name, projection in self._quantized(kind, self.up_proj.recipe, floats).items():
            state |= projection.state_dict(prefix=f"{prefix}{name}.")
        return state


class Fp8Experts(QuantizedExperts):
    """`QuantizedExperts` for the FP8 recipes."""

    _recipes, _weights_type = RECIPES, Projection


def experts_type(*recipes: str) -> type[QuantizedExperts]:
    return Fp8Experts if all(FORMATS[each].is_fp8 for each in recipes) else QuantizedExperts
