"""One quantized weight of every expert."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from genai_ops.nn import mixed
from genai_ops.nn.linear import QuantizedLinear, check_bias
from genai_ops.nn.packed import PackedModule
from genai_ops.ops import fnuz
from genai_ops.ops.checks import refuse_shape, require_tensor
from genai_ops.ops.experts import Stack
from genai_ops.ops.grouped import f8f8bf16_groupwise_grouped, f8f8bf16_rowwise_grouped_stacked
from genai_ops.ops.quantize import quantize_fp8_group
from genai_ops.runtime import loading
from genai_ops.runtime.backends import own_fp8
from genai_ops.runtime.host import on_huge_pages
from genai_ops.weights.checks import check_weight, checked
from genai_ops.weights.packing import best_layout, pack, unpack
from genai_ops.weights.recipes import (
    BLOCK,
    FORMATS,
    QuantizedWeight,
    check_activations,
    check_recipe,
    format_of,
    quantize_weight,
    why_unfit,
)
from genai_ops.weights.shards import unbind

Weights = TypeVar("Weights", bound="ExpertWeights")


def recipe_for_experts(recipe: str) -> str:
    """What a model's experts get: "rowwise" for any FP8 recipe without blocks."""
    row = FORMATS[recipe]
    return "rowwise" if row.is_fp8 and not row.is_blocked else recipe


def _scheme_of(weight: QuantizedWeight) -> tuple[Any, ...]:
    form = weight.recipe, weight.format.block, weight.shape, weight.scale.dtype
    cap = weight.input_scale_ub
    is_known = cap is not None and not cap.is_meta
    return *form, weight.input_scale is None, cap.item() if is_known else cap is None  # type: ignore[union-attr]


class ExpertWeights(PackedModule):
    """[experts, N, K], quantized by any of `ALL_RECIPES` and packed, for `fused_moe`.

    Make one with `from_float`, `from_quantized` or `from_layers`. Its state dict has
    `QuantizedLinear`'s keys, and every tensor but `input_scale_ub` has the experts as its first
    dimension.
    """

    def __init__(self, count: int, weights: Iterable[QuantizedWeight]) -> None:
        """It packs one expert at a time, so that there is no second copy."""
        super().__init__()
        self._stack, index = (count,), -1
        for index, each in enumerate(map(self._adapted, weights)):
            if index == 0:
                self._take_the_form_of(each)
                scheme = _scheme_of(each)
            if _scheme_of(each) != scheme:
                raise ValueError(f"expert {index} has another scheme, shape or cap than expert 0")
            buffers = (
                mixed.buffers_of(each) if each.format.is_mixed else {"weight_scale": each.scale}
            )
            buffers["packed_weight"] = pack(each.codes, self._layout)
            for name, part in (buffers | {"input_scale": each.input_scale}).items():
                self._store(name, index, part)
        if index + 1 != count or not count:
            raise ValueError(f"there are {index + 1} experts, but there must be {count or 'some'}")

    def _adapted(self, weight: QuantizedWeight) -> QuantizedWeight:
        """One scale for a whole input would depend on the other tokens, so each row gets one."""
        row = weight.format
        if weight.codes.dtype != row.element:
            raise ValueError(f"experts must be {row.element}, and not {weight.codes.dtype}")
        if row.is_blocked and not row.is_mixed and row.block != BLOCK:
            raise ValueError(f"experts' blocks must be {BLOCK}, and not {row.block}")
        is_fixed = weight.input_scale is not None
        if row.is_fp8 and not row.is_blocked and (is_fixed or not row.block[0]):
            return weight._replace(
                scale=weight.scale.expand(len(weight.codes), 1), recipe="rowwise"
            )
        return weight

    def _take_the_form_of(self, weight: QuantizedWeight) -> None:
        row, codes = weight.format, weight.codes
        self.out_features, self.in_features = weight.shape
        self.recipe, self.block_size = weight.recipe, row.block if row.is_blocked else BLOCK
        self._format, self._weight_dtype = format_of(self.recipe, self.block_size), codes.dtype
        self._layout = best_layout(codes.device, codes.dtype, self.in_features, row)
        for name in ("packed_weight", *mixed.BUFFERS * row.is_mixed):
            self.register_buffer(name, None, persistent=False)
        for name in (*["weight_scale"] * (not row.is_mixed), "input_scale"):
            self.register_buffer(name, None)
        cap = weight.input_scale_ub
        self.register_buffer("input_scale_ub", None if cap is None else cap.clone())
        self.register_parameter("bias", None)

    def _store(self, name: str, index: int, part: Tensor | None) -> None:
        """Only some experts may have zero points, or an order."""
        if part is None:
            return
        if (stack := self._buffers[name]) is None:
            stack = self._buffers[name] = on_huge_pages(part.new_empty(*self._stack, *part.shape))
            if name in ("order", "packed_zero_point"):
                stack[:] = torch.arange(len(part), device=part.device) if name == "order" else 0
        stack[index] = part

    @classmethod
    def from_float(
        cls: type[Weights],
        weight: Tensor,
        recipe: str = "rowwise",
        bias: Tensor | None = None,
        activations: str | None = None,
    ) -> Weights:
        """Quantizes each expert of [E, N, K] as `QuantizedLinear` would. `bias` is [E, N]."""
        caller = f"{cls.__name__}.from_float"
        check_recipe(caller, recipe)
        check_activations(caller, recipe, activations)
        require_tensor(caller, "weight", weight)
        if weight.dim() != 3 or not len(weight):
            refuse_shape(caller, "weight", weight, "must be [E, N, K], with an expert or more")
        check_weight(caller, "weight", weight.detach())
        if reason := why_unfit(recipe, weight.shape[2]):
            raise ValueError(f"{caller}: {reason}")
        check_bias(caller, bias, weight.shape[:2], weight)
        each_quantized = (quantize_weight(recipe, each.contiguous()) for each in weight.detach())
        return cls(len(weight), each_quantized)._finished(bias, activations)

    @classmethod
    def from_quantized(
        cls: type[Weights],
        weights: QuantizedWeight | Sequence[QuantizedWeight],
        bias: Tensor | None = None,
        activations: str | None = None,
    ) -> Weights:
        """Packs codes and scales, with no rounding: one weight [E, N, K], or one for each expert.

        `bias` is [E, N]. A `tensorwise` weight runs as `rowwise`.
        """
        caller = f"{cls.__name__}.from_quantized"
        given = unbind(weights) if isinstance(weights, QuantizedWeight) else weights
        if not isinstance(given, Sequence) or not given:
            raise TypeError(
                f"{caller}: weights must be a QuantizedWeight, or a list of one or more"
            )
        experts = [checked(caller, f"weights[{index}]", each) for index, each in enumerate(given)]
        first = experts[0]
        check_activations(caller, first.recipe, activations)
        check_bias(caller, bias, (len(experts), first.shape[0]), first.codes)
        return cls._stacking(caller, len(experts), experts)._finished(bias, activations)

    @classmethod
    def _stacking(
        cls: type[Weights], caller: str, count: int, experts: Iterable[QuantizedWeight]
    ) -> Weights:
        try:
            return cls(count, experts)
        except ValueError as error:
            raise ValueError(f"{caller}: {error}") from None

    @classmethod
    def from_layers(cls: type[Weights], layers: Sequence[QuantizedLinear]) -> Weights:
        """Stacks one layer for each expert, with no rounding. They must be of one kind."""
        caller = f"{cls.__name__}.from_layers"
        if not layers or not all(isinstance(each, QuantizedLinear) for each in layers):
            raise TypeError(f"{caller}: layers must be a list of one QuantizedLinear or more")
        biases = [each.bias for each in layers if each.bias is not None]
        if 0 < len(biases) < len(layers):
            raise ValueError(f"{caller}: only some of the layers have a bias")
        if len({each.activations == "int8" for each in layers}) > 1:
            raise ValueError(f"{caller}: only some of the layers have int8 activations")
        weights = cls._stacking(caller, len(layers), (each._held() for each in layers))
        return weights._finished(torch.stack([*biases]) if biases else None, layers[0].activations)

    def _finished(self: Weights, bias: Tensor | None, activations: str | None) -> Weights:
        if bias is not None:
            own = bias.detach().clone(memory_format=torch.contiguous_format)
            self.bias = nn.Parameter(own, requires_grad=False)
        self.activations = activations
        return self

    @property
    def num_experts(self) -> int:
        return self._stack[0]

    @property
    def _name(self) -> str:
        return "ExpertWeights"

    def of_expert(self, index: int) -> QuantizedWeight:
        loading.require_own_memory(self._name, self)
        row, n = self._format, self.out_features
        codes = unpack(self.packed_weight[index], self._layout, n, self.in_features * row.bits // 8)
        if row.is_mixed:
            parts = mixed.plain_parts(self, index)
            return QuantizedWeight(codes, recipe=self.recipe, block_size=self.block_size, **parts)
        fixed = None if self.input_scale is None else self.input_scale[index]
        scales = fixed, self.input_scale_ub
        return QuantizedWeight(codes, self.weight_scale[index], self.recipe, BLOCK, *scales)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The [E, N, K] that the codes and scales stand for."""
        experts = range(self.num_experts)
        return torch.stack([self.of_expert(index).dequantize(dtype) for index in experts])

    def _operands(self) -> Stack:
        # Module.__getattr__ takes about a microsecond for each tensor, which shows in decoding.
        held, row = self._buffers, self._format
        if self.activations and (self.activations != "int8" or row.bits != 4):
            check_activations(self._name, self.recipe, self.activations)
        if row.is_mixed:
            scales = [
                held["packed_scale"],
                held["packed_zero_point"],
                held["factor"],
                held["order"],
            ]
        else:
            scales = [held["weight_scale"], None, None, None]
        inputs = [held["input_scale"], held["input_scale_ub"], self._parameters["bias"]]
        in_int8 = self.activations == "int8" and row.bits == 4
        parts = [held["packed_weight"], *scales, *inputs]
        return Stack(parts, self.out_features, self.in_features, self.recipe, self._layout, in_int8)

    def extra_repr(self) -> str:
        shape = [self.num_experts, self.out_features, self.in_features]
        return (
            f"{shape}, recipe={self.recipe!r}"
            + ", bias=True" * (self.bias is not None)
            + f", activations={self.activations!r}" * bool(self.activations)
        )


class Projection(ExpertWeights):
    """Those of `Fp8Experts`. Released programs may call one as a grouped GEMM."""

    @property
    def _name(self) -> str:
        return "Fp8Experts"

    def _adapted(self, weight: QuantizedWeight) -> QuantizedWeight:
        if not weight.format.is_fp8:
            raise ValueError(f"experts must be FP8, and not {weight.recipe}")
        weight = super()._adapted(weight)
        return weight._replace(recipe=recipe_for_experts(weight.recipe))

    @property
    def _is_halved(self) -> bool:
        return own_fp8(self.packed_weight.device) == torch.float8_e4m3fnuz

    def quantize(self, x: Tensor, experts: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        if self._format.is_blocked:
            return quantize_fp8_group(x, scale_ub=self.input_scale_ub, m_sizes=sizes)
        fixed = self.input_scale
        fixed = None if fixed is None else fixed[experts.clamp(max=self.num_experts - 1)]
        return self._format.quantize_input(x, fixed, self.input_scale_ub, self._is_halved)

    def forward(self, xq: Tensor, x_scale: Tensor, sizes: Tensor) -> Tensor:
        if self.packed_weight.numel() >= 2**20 and not torch.compiler.is_compiling():
            warnings.warn(
                "Fp8Experts: calling a projection alone unpacks its weight each time; "
                "call the experts, or fused_moe",
                stacklevel=4,
            )
        codes, scale = self.weight, self.weight_scale
        codes, scale = fnuz.to_fnuz(codes, scale) if self._is_halved else (codes, scale)
        if self._format.is_blocked:
            return f8f8bf16_groupwise_grouped(xq, codes, x_scale, scale.mT, sizes)
        return f8f8bf16_rowwise_grouped_stacked(xq, codes, x_scale, scale, sizes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "plain_weight" not in state:  # The first release held its codes unpacked.
            buffers: dict[str, Any] = dict(state["_buffers"], packed_weight=None)
            count, n, k = (codes := buffers.pop("weight")).shape
            state = state | {
                "plain_weight": (codes, torch.float8_e4m3fn),
                "_buffers": buffers,
                "_non_persistent_buffers_set": {"packed_weight"},
                "_parameters": {"bias": None},
                "_stack": (count,),
                "out_features": n,
                "in_features": k,
            }
        super().__setstate__(state)
