"""A mixture of experts with FP8 weights, on the grouped GEMMs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.nn.linear import check_weight
from genai_ops.ops import fnuz
from genai_ops.ops.derivatives import is_differentiated
from genai_ops.ops.experts import _with_grouped_gradient
from genai_ops.ops.grouped import f8f8bf16_groupwise_grouped, f8f8bf16_rowwise_grouped_stacked
from genai_ops.ops.quantize import quantize_fp8_group
from genai_ops.runtime import loading
from genai_ops.runtime.backends import own_fp8
from genai_ops.runtime.tensors import require_dense, safe_to_copy
from genai_ops.weights.packing import without_casting
from genai_ops.weights.recipes import (
    BLOCK,
    FORMATS,
    INPUT_SCALES,
    RECIPES,
    QuantizedWeight,
    check_recipe,
    quantize_weight,
)

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_E4M3 = torch.float8_e4m3fn
_REFUSED = object()
"""In a state dict, in place of a projection's weight: the experts stay as they are."""


def is_fused_experts(module: nn.Module) -> bool:
    """Whether it is transformers' usual kind: down(act(gate(x)) * up(x)), with no bias."""
    usual = {"has_gate": True, "has_bias": False, "is_transposed": False, "is_concatenated": True}
    return (
        dict(module.named_parameters()).keys() == {"gate_up_proj", "down_proj"}
        and all(getattr(module, key, None) is value for key, value in usual.items())
        and getattr(getattr(module, "_apply_gate", None), "__name__", "") == "_default_apply_gate"
    )


def float_projections(gate_up_proj: Tensor, down_proj: Tensor) -> tuple[Tensor, ...]:
    """[experts, N, K] each, in the order of PROJECTIONS."""
    return *gate_up_proj.detach().chunk(2, dim=1), down_proj.detach()


def recipe_for_experts(recipe: str) -> str:
    """The grouped GEMMs take FP8 scaled by their own blocks, or else by row."""
    return recipe if FORMATS[recipe].block == BLOCK else "rowwise"


class Projection(nn.Module):
    """One weight of every expert. Its scales are [experts, ...] of `Fp8Linear`'s."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    input_scale_ub: Tensor | None

    def __init__(self, count: int, weights: Iterable[QuantizedWeight]) -> None:
        super().__init__()
        for index, each in enumerate(weights):  # One at a time, so there is no second copy.
            is_blocked, n = each.format.is_blocked, len(each.codes)
            fits = not is_blocked or (each.format.block == BLOCK and each.input_scale is None)
            if each.codes.dtype != _E4M3 or not fits:
                raise ValueError(
                    f"experts must be {_E4M3}, and their blocks {BLOCK} with no input_scale"
                )
            scale = each.scale if is_blocked else each.scale.expand(n, 1)
            parts = {"weight": each.codes, "weight_scale": scale, "input_scale": each.input_scale}
            if index == 0:
                self.recipe = recipe_for_experts(each.recipe)
                for name, part in parts.items():
                    stack = None if part is None else part.new_empty(count, *part.shape)
                    self.register_buffer(name, stack)
                self.register_buffer("input_scale_ub", each.input_scale_ub)
            scheme = recipe_for_experts(each.recipe), each.input_scale is None
            if scheme != (self.recipe, self.input_scale is None):
                raise ValueError(f"expert {index} has another scheme than expert 0")
            for name, part in parts.items():
                if part is not None:
                    getattr(self, name)[index] = part
        self._fit_the_device()

    @property
    def _halved(self) -> bool:
        return self.weight.dtype != _E4M3

    def _fit_the_device(self) -> None:
        wanted = own_fp8(self.weight.device) == torch.float8_e4m3fnuz
        if wanted != self._halved:
            self.weight = (fnuz.halved if wanted else fnuz.doubled)(self.weight)
            self.weight_scale = self.weight_scale * (2 if wanted else 0.5)

    def _plain(self, index: int | slice = slice(None)) -> tuple[Tensor, Tensor]:
        loading.require_own_memory("Fp8Experts", self)
        codes, scale = self.weight[index], self.weight_scale[index]
        return (fnuz.doubled(codes), scale / 2) if self._halved else (codes, scale)

    def of_expert(self, index: int) -> QuantizedWeight:
        fixed = None if self.input_scale is None else self.input_scale[index]
        return QuantizedWeight(*self._plain(index), self.recipe, BLOCK, fixed, self.input_scale_ub)

    def _fixed_scales(self, experts: Tensor) -> Tensor | None:
        if self.input_scale is None:
            return None
        require_dense("Fp8Experts", "input_scale", self.input_scale)
        return self.input_scale[experts.clamp(max=len(self.weight) - 1)]

    def quantize(self, x: Tensor, experts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        if FORMATS[self.recipe].is_blocked:
            return quantize_fp8_group(x, scale_ub=self.input_scale_ub, m_sizes=sizes)
        fixed = self._fixed_scales(experts)
        return FORMATS[self.recipe].quantize_input(x, fixed, self.input_scale_ub, self._halved)

    def forward(self, xq: Tensor, x_scale: Tensor, sizes: Tensor) -> Tensor:
        if FORMATS[self.recipe].is_blocked:
            return f8f8bf16_groupwise_grouped(xq, self.weight, x_scale, self.weight_scale.mT, sizes)
        return f8f8bf16_rowwise_grouped_stacked(xq, self.weight, x_scale, self.weight_scale, sizes)

    def _product(
        self, x: Tensor, quantized: tuple[Tensor, Tensor], experts: Tensor, sizes: Tensor
    ) -> Tensor:
        """`quantized` came from `x`, detached."""
        y, row = self(*quantized, sizes), FORMATS[self.recipe]
        if not is_differentiated(x):
            return y
        x = row.unclipped(x, self._fixed_scales(experts), self.input_scale_ub)
        return _with_grouped_gradient(y, x, self.weight, self.weight_scale, sizes, row.block)

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, recipe={self.recipe!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Projection:
        nn.Module._apply(self, lambda tensor: without_casting(fn, tensor), recurse)
        self._fit_the_device()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"], destination[prefix + "weight_scale"] = self._plain()

    def _checked(
        self, state_dict: dict[str, Any], prefix: str, assign: bool, overwritten: list[Tensor]
    ) -> dict[str, Tensor]:
        """The entries to load, in forms whose copying cannot fail or change one another."""
        shapes = {name: each.shape for name, each in self.named_buffers(remove_duplicate=False)}
        given = loading.checked_weight(
            "Fp8Experts", self, state_dict, prefix, shapes, (_E4M3,), assign
        )
        if "weight" in given and not assign:
            given["weight"] = safe_to_copy(given["weight"], self.weight, overwritten)
        return {prefix + name: value for name, value in given.items()}

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        keys = prefix + "weight", prefix + "weight_scale"
        if state_dict.get(keys[0]) is _REFUSED:
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            state_dict = state_dict | self._checked(
                state_dict, prefix, assign, loading.own_tensors(self)
            )
        except (TypeError, ValueError) as error:
            rest[-1].append(str(error))
            return
        if self._halved and keys[0] in state_dict:
            state_dict |= zip(keys, fnuz.to_fnuz(*(state_dict[key] for key in keys)), strict=True)
        with loading.writing_to(self):
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        self._fit_the_device()

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle cannot read FP8 tensors back.
        codes, scale = self._plain()
        buffers = self._buffers | {"weight": codes.view(torch.uint8), "weight_scale": scale}
        return nn.Module.__getstate__(self) | {"_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self.weight = self.weight.view(_E4M3)
        self._fit_the_device()


class Fp8Experts(nn.Module):
    """Stands in for the fused experts of a transformers model. Make one with `from_float`.

    Each projection is one grouped GEMM, and nothing waits for the device.
    """

    gate_proj: Projection
    up_proj: Projection
    down_proj: Projection

    def __init__(
        self, projections: Iterable[Projection], act_fn: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        for name, projection in zip(PROJECTIONS, projections, strict=True):
            self.add_module(name, projection)
        self.act_fn, self.num_experts = act_fn, len(self.gate_proj.weight)

    @classmethod
    def from_float(cls, experts: Any, recipe: str = "rowwise") -> Fp8Experts:
        """Any FP8 recipe but "groupwise" gives "rowwise"."""
        check_recipe("Fp8Experts.from_float", recipe, RECIPES)
        if not isinstance(experts, nn.Module) or not is_fused_experts(experts):
            raise TypeError(
                f"Fp8Experts.from_float: experts is a {type(experts).__name__}, but must be "
                "transformers' gated experts, with no bias and not transposed"
            )
        source: Any = experts
        projections = _quantized(recipe, source.gate_up_proj, source.down_proj)
        return cls(projections, source.act_fn).train(source.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The index `num_experts` stands for no expert."""
        require_dense("Fp8Experts", "hidden_states", hidden_states)
        require_dense("Fp8Experts", "top_k_index", top_k_index)
        require_dense("Fp8Experts", "top_k_weights", top_k_weights)
        experts, order = top_k_index.flatten().sort(stable=True)
        counts = experts.new_zeros(self.num_experts + 1)
        sizes = counts.scatter_add_(0, experts, torch.ones_like(experts))[:-1]
        x = hidden_states[order // top_k_index.shape[-1]]
        groups = experts, sizes
        for_gate = self.gate_proj.quantize(x.detach(), *groups)
        is_alike = self.up_proj.recipe == self.gate_proj.recipe and all(
            getattr(self.up_proj, name) is getattr(self.gate_proj, name) for name in INPUT_SCALES
        )
        for_up = for_gate if is_alike else self.up_proj.quantize(x.detach(), *groups)
        gate = self.gate_proj._product(x, for_gate, *groups)
        inner = self.act_fn(gate) * self.up_proj._product(x, for_up, *groups)
        y = self.down_proj._product(
            inner, self.down_proj.quantize(inner.detach(), *groups), *groups
        )
        by_token = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, top_k_index.shape)
        return (by_token * top_k_weights[..., None].float()).sum(-2).to(hidden_states.dtype)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Torch loads the projections next, from what this leaves in `state_dict`."""
        _, missing_keys, _, error_msgs = rest
        keys = prefix + "gate_up_proj", prefix + "down_proj"
        floats = [state_dict.pop(key) for key in keys] if state_dict.keys() >= set(keys) else []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
        assign = local_metadata.get("assign_to_params_buffers", False)
        overwritten = loading.own_tensors(self)
        projections = {f"{prefix}{name}.": getattr(self, name) for name in PROJECTIONS}
        try:
            if floats:
                state_dict |= self._state_of_floats(prefix, *floats)
            for home, projection in projections.items():
                state_dict |= projection._checked(state_dict, home, assign, overwritten)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
        else:
            wanted = (
                home + name
                for home, projection in projections.items()
                for name, _ in projection.named_buffers(remove_duplicate=False)
            )
            missing = [key for key in wanted if key not in state_dict]
            if not missing or not loading.is_strict():
                return
            missing_keys += missing
        state_dict |= {home + "weight": _REFUSED for home in projections}

    def _state_of_floats(self, prefix: str, gate_up_proj: Any, down_proj: Any) -> dict[str, Any]:
        """Float experts are quantized as they load."""
        count, inner, width = self.gate_proj.weight.shape
        for name, value, shape in (
            ("gate_up_proj", gate_up_proj, (count, 2 * inner, width)),
            ("down_proj", down_proj, (count, width, inner)),
        ):
            loading.check_tensor(prefix + name, value, shape, self.gate_proj.weight, assign=True)
        state: dict[str, Any] = {}
        projections = _quantized(self.gate_proj.recipe, gate_up_proj, down_proj)
        for name, projection in zip(PROJECTIONS, projections, strict=True):
            state |= projection.state_dict(prefix=f"{prefix}{name}.")
        return state


def _quantized(recipe: str, gate_up_proj: Tensor, down_proj: Tensor) -> Iterable[Projection]:
    for name, stack in zip(PROJECTIONS, float_projections(gate_up_proj, down_proj), strict=True):
        check_weight("Fp8Experts", name, stack)
        weights = (quantize_weight(recipe_for_experts(recipe), each) for each in stack)
        yield Projection(len(stack), weights)
