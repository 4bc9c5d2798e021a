"""A linear layer with a quantized weight."""

from __future__ import annotations

from collections.abc import Callable
from functools import partialmethod
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from genai_ops.nn.packed import PackedModule
from genai_ops.ops.checks import refuse_shape, require_same_device, require_tensor
from genai_ops.ops.derivatives import is_differentiated
from genai_ops.ops.linear import _quantized_gemm, _quantized_linear, _with_linear_gradient
from genai_ops.ops.mixed_linear import _mixed_linear
from genai_ops.runtime.dtypes import FLOAT_DTYPES
from genai_ops.runtime.loading import require_own_memory
from genai_ops.runtime.tensors import require_dense
from genai_ops.weights.checks import check_sizes, check_weight, checked, require_float
from genai_ops.weights.recipes import (
    ALL_RECIPES,
    BLOCK,
    FORMATS,
    INPUT_SCALES,
    RECIPES,
    QuantizedWeight,
    check_activations,
    check_recipe,
    format_of,
    quantize_weight,
    scale_shape,
    why_unfit,
)

Layer = TypeVar("Layer", bound="QuantizedLinear")


def check_convertible(caller: str, name: str, linear: nn.Module) -> None:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"{caller}: {name} must be a torch.nn.Linear, not {type(linear).__name__}")
    check_weight(caller, f"{name}.weight", linear.weight.detach())
    require_own_memory(caller, linear, f"{name}.")


def check_bias(caller: str, bias: Tensor | None, shape: tuple[int, ...], weight: Tensor) -> None:
    if bias is None:
        return
    require_tensor(caller, "bias", bias, FLOAT_DTYPES)
    if bias.shape != shape:
        refuse_shape(caller, "bias", bias, f"must be {list(shape)}")
    require_same_device(caller, **{"the weight": weight, "bias": bias})


def _own(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)


class QuantizedLinear(PackedModule):
    """`nn.Linear` with a frozen weight, quantized by any of `ALL_RECIPES`.

    The output has the input's dtype: bf16, fp16 or fp32.

    Make one with `from_float` or `from_quantized`, or construct one and load a state dict. That
    holds `weight` (codes, [N, K]), `weight_scale` (fp32, 2-D) and `bias`. It may also hold
    `input_scale`, a fixed scale for the input, or `input_scale_ub`, a cap on its magnitude.
    `dtype` is the bias's. `block_size` replaces the block of a recipe whose scales vary along K.

    A 4-bit or MX layer's `weight` has two 4-bit codes in a uint8, and its `weight_scale` is
    [N, K / block] in the format's own type. NVFP4 adds `weight_global_scale`, and INT4 may add
    `weight_zero_point` and `input_order`. With `activations="int8"`, a 4-bit weight is multiplied
    in integers, by an input that is quantized block by block.
    """

    _recipes = ALL_RECIPES

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
        block_size: tuple[int, int] | None = None,
        activations: str | None = None,
    ) -> None:
        super().__init__()
        caller = type(self).__name__
        check_recipe(caller, recipe, self._recipes)
        check_activations(caller, recipe, activations)
        check_sizes(caller, recipe, out_features, in_features, block_size)
        if block_size is None:
            block_size = FORMATS[recipe].block if FORMATS[recipe].is_blocked else BLOCK
        self.activations = activations
        self.in_features, self.out_features, self.recipe = in_features, out_features, recipe
        self.block_size = (block_size[0], block_size[1])
        self._format = row = format_of(recipe, self.block_size)
        row_bytes = in_features * row.bits // 8
        codes = torch.zeros(out_features, row_bytes, dtype=row.element, device=device)
        shape = scale_shape(recipe, out_features, in_features, self.block_size)
        scale, one = codes.new_ones(shape, dtype=row.scale), codes.new_ones(1, dtype=torch.float32)
        self.register_buffer("packed_weight", None, persistent=False)
        self._hold_all(
            QuantizedWeight(codes, scale, recipe, global_scale=one if row.tensor_scale else None)
        )
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_float(
        cls: type[Layer], linear: nn.Linear, recipe: str = "rowwise", activations: str | None = None
    ) -> Layer:
        """Quantize a linear layer, which is left as it was."""
        caller = f"{cls.__name__}.from_float"
        check_recipe(caller, recipe, cls._recipes)
        check_activations(caller, recipe, activations)
        check_convertible(caller, "linear", linear)
        if reason := why_unfit(recipe, linear.weight.shape[1]):
            raise ValueError(f"{caller}: linear.{reason}")
        bias = None if linear.bias is None else linear.bias.detach().clone()
        layer = cls._holding(quantize_weight(recipe, linear.weight.detach()), bias)
        layer.activations = activations
        return layer.train(linear.training)

    @classmethod
    def from_quantized(
        cls: type[Layer],
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        activations: str | None = None,
    ) -> Layer:
        """Pack codes and scales for their device's back end, with no rounding. It copies them."""
        caller = f"{cls.__name__}.from_quantized"
        weight = checked(caller, "weight", weight)
        check_recipe(caller, weight.recipe, cls._recipes)
        check_activations(caller, weight.recipe, activations)
        check_bias(caller, bias, weight.shape[:1], weight.codes)
        held = ("scale", *INPUT_SCALES)  # Packing copies the others.
        copies = {name: _own(getattr(weight, name)) for name in held}
        layer = cls._holding(weight._replace(**copies), _own(bias))  # type: ignore[arg-type]
        layer.activations = activations
        return layer

    @classmethod
    def _holding(cls: type[Layer], weight: QuantizedWeight, bias: Tensor | None) -> Layer:
        n, k = weight.shape
        layer = cls(k, n, False, "meta", recipe=weight.recipe, block_size=weight.block_size)
        layer._hold_all(weight)
        layer.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ takes about a microsecond for each tensor, which shows in decoding.
        own = self._parameters
        return self._product(input, own["bias"] if "bias" in own else self.bias)  # noqa: SIM401

    def _product(self, input: Tensor, bias: Tensor | None) -> Tensor:
        buffers: dict[str, Any] = self._buffers
        n, k = self.out_features, self.in_features
        if self._format.is_mixed:
            return self._mixed_product(input, bias)
        if (
            buffers["input_scale"] is not None
            or buffers["input_scale_ub"] is not None
            or self._format is not FORMATS[self.recipe]
        ):
            x = self._rows_of(input)
            y = self._with_gradient(x, bias, self._in_two_steps)
            return y.reshape(*input.shape[:-1], n)
        weight, scale = buffers["packed_weight"], buffers["weight_scale"]
        return _quantized_linear(input, weight, scale, bias, n, k, self.recipe, self._layout)

    def _mixed_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        held: dict[str, Any] = self._buffers
        for name in INPUT_SCALES:
            if held[name] is not None:
                raise ValueError(
                    f"{self._name}: {name} is set, but the {self.recipe} recipe has none"
                )
        if self.activations and (self.activations != "int8" or self._format.bits != 4):
            check_activations(self._name, self.recipe, self.activations)
        if held["order"] is not None:
            x = self._rows_of(x).index_select(1, held["order"]).view(x.shape)
        return _mixed_linear(
            x,
            held["packed_weight"],
            held["packed_scale"],
            held["packed_zero_point"],
            held["factor"],
            bias,
            self.out_features,
            self.in_features,
            self.recipe,
            self._layout,
            self.activations == "int8",
        )

    def _in_two_steps(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(*self._quantize(x), bias, x.dtype)

    def _with_gradient(
        self, x: Tensor, bias: Tensor | None, product: Callable[[Tensor, Tensor | None], Tensor]
    ) -> Tensor:
        """Calls `product`, whose own ops have no gradient."""
        if not is_differentiated(x, bias):
            return product(x, bias)
        y = product(x.detach(), None if bias is None else bias.detach())
        x = self._format.unclipped(x, self.input_scale, self.input_scale_ub)
        sizes = self.out_features, self.in_features, *self._format.block
        weight, scale = self.packed_weight, self.weight_scale
        return _with_linear_gradient(y, x, weight, scale, bias, *sizes, self._layout)

    def _rows_of(self, input: Tensor) -> Tensor:
        require_dense(self._name, "input", input)
        for name in INPUT_SCALES:
            if (scale := self._buffers[name]) is not None:
                require_dense(self._name, name, scale)
        require_float(self._name, "input", input)
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(
                f"{self._name}: input has shape {list(input.shape)}, "
                f"but must be [..., {self.in_features}]"
            )
        return input.flatten(0, -2) if input.dim() > 1 else input[None]

    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        halved = self.packed_weight.dtype != self._weight_dtype
        return self._format.quantize_input(x, self.input_scale, self.input_scale_ub, halved)

    def _multiply(
        self, xq: Tensor, x_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        n, k, (rows, depth) = self.out_features, self.in_features, self._format.block
        scale = self.weight_scale if rows else self.weight_scale.expand(n, -1)
        sizes = n, k, rows or 1, depth or max(k, 1)
        return _quantized_gemm(
            xq, self.packed_weight, x_scale, scale, bias, *sizes, dtype, self._layout
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, recipe={self.recipe!r}"
        ) + f", activations={self.activations!r}" * bool(self.activations)


class Fp8Linear(QuantizedLinear):
    """`QuantizedLinear` for the FP8 recipes. It takes the same arguments.

    | recipe        | a weight scale for each | the input is quantized by |
    |---------------|-------------------------|---------------------------|
    | "rowwise"     | output feature          | row                       |
    | "weight-only" | output feature          | nothing: it is bf16       |
    | "groupwise"   | block of 128 × 128      | run of 128 in a row       |
    | "tensorwise"  | weight                  | call                      |
    """

    _recipes = RECIPES
    if not TYPE_CHECKING:  # Only this default differs from the base's.
        __init__ = partialmethod(QuantizedLinear.__init__, block_size=BLOCK)


def linear_type(recipe: str) -> type[QuantizedLinear]:
    return Fp8Linear if FORMATS[recipe].is_fp8 else QuantizedLinear
