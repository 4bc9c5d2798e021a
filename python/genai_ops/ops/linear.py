"""The ops behind the linear layers. `layout` names a row of core/layouts.h."""

from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.fakes import count_blocks, quantized
from genai_ops.ops.registry import op, ops
from genai_ops.runtime import core
from genai_ops.runtime.dtypes import FP8_DTYPES

_HALVED = "-fnuz"


def layer_name(element: torch.dtype) -> str:
    """What a layer's errors start with."""
    return "Fp8Linear" if element in FP8_DTYPES else "QuantizedLinear"


@op(
    lambda a: quantized(a.x, count_blocks((a.block_rows, a.block_depth), *a.x.shape), dtype=a.dtype)
)
def _quantize(
    x: Tensor,
    dtype: torch.dtype | None,
    block_rows: int,
    block_depth: int,
    multiplies: bool,
    amax_floor: float,
    scale_ub: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The codes of [M, K], and a scale for each block. With no `dtype`, the device's own FP8."""


@op(lambda a: quantized(a.x, (1, 1), dtype=a.dtype))
def _quantize_with_scale(
    x: Tensor, dtype: torch.dtype | None, scale: Tensor, doubles: bool
) -> tuple[Tensor, Tensor]:
    """The codes under one given scale, or under twice that; and the scale that they have."""


def _packed(a: Any) -> Tensor:
    n, k = map(int, a.weight.shape)
    shape, dtype = core.packed_form(a.layout, n, k, a.weight.dtype)
    return a.weight.new_empty(shape, dtype=dtype)


def _unpacked(a: Any) -> Tensor:
    dtype = torch.float8_e4m3fn if a.layout.endswith(_HALVED) else a.weight.dtype
    return a.weight.new_empty((a.n, a.k), dtype=dtype)


@op(_packed)
def _pack_weight(weight: Tensor, layout: str) -> Tensor:
    """Codes [N, K] as an opaque buffer."""


@op(_unpacked)
def _unpack_weight(weight: Tensor, layout: str, n: int, k: int) -> Tensor:
    """Undoes `_pack_weight`."""


def per_element(scale: Tensor, block: tuple[int, int], n: int, k: int) -> Tensor:
    """A weight's scales, in a shape that broadcasts to [N, K]."""
    for dim, (side, size) in enumerate(zip(block, (n, k), strict=True)):
        if side > 1 and scale.shape[dim] > 1:
            scale = scale.repeat_interleave(side, dim).narrow(dim, 0, size)
    return scale


def dequantized(codes: Tensor, scale: Tensor, block: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """The floats that a weight [N, K] stands for."""
    return (
        codes.to(torch.float32, copy=True).mul_(per_element(scale, block, *codes.shape)).to(dtype)
    )


def _input_gradient(a: Any, gradient: Tensor, block: tuple[int, int]) -> Tensor:
    """Rounding the input counts as the identity. The widened weight is freed at once."""
    codes = _unpack_weight(a.weight, a.layout, a.out_features, a.in_features)
    return gradient @ dequantized(codes, a.weight_scale, block, gradient.dtype)


def bias_gradient(_: Any, gradient: Tensor) -> Tensor:
    return gradient[None].flatten(0, -2).sum(0, dtype=torch.float32)


@op(
    lambda a: a.input.new_empty((*a.input.shape[:-1], a.out_features)),
    gradients={
        "input": lambda a, gradient: _input_gradient(a, gradient, core.FORMATS[a.recipe]["block"]),
        "bias": bias_gradient,
    },
    buffers=["weight", "weight_scale", "bias"],
    caller=lambda a: layer_name(a.weight.dtype),
)
def _quantized_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    recipe: str,
    layout: str,
) -> Tensor:
    """Quantizes `input` as the recipe says, and multiplies it by a packed weight."""


@op(
    lambda a: a.XQ.new_empty((*a.XQ.shape[:-1], a.out_features), dtype=a.out_dtype),
    caller=lambda a: layer_name(a.weight.dtype),
)
def _quantized_gemm(
    XQ: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    block_n: int,
    block_k: int,
    out_dtype: torch.dtype,
    layout: str,
) -> Tensor:
    """The same, for an input that is quantized already."""


@op(
    lambda a: torch.empty_like(a.result),
    in_python=True,
    gradients={
        "input": lambda a, gradient: _input_gradient(a, gradient, (a.block_n, a.block_k)),
        "bias": bias_gradient,
        "result": lambda _, gradient: gradient,
    },
    caller=lambda a: layer_name(a.weight.dtype),
)
def _with_linear_gradient(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    block_n: int,
    block_k: int,
    layout: str,
) -> Tensor:
    """Gives `_quantized_linear`'s gradients to a result that came from detached operands."""
    return result.clone()


def _layout_of(weight: Tensor, halved: bool) -> str:
    return "rows-fnuz" if halved else "rows" if weight.dim() == 2 else "4x64"


@op(is_retired=True)
def _packed_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    recipe: str,
    halved: bool = False,
) -> Tensor:
    """For exported programs that name no layout."""
    sizes, layout = (out_features, in_features), _layout_of(weight, halved)
    return ops.quantized_linear(input, weight, weight_scale, bias, *sizes, recipe, layout)


@op(is_retired=True)
def _packed_gemm(
    XQ: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_features: int,
    in_features: int,
    block_n: int,
    block_k: int,
    out_dtype: torch.dtype,
    halved: bool,
) -> Tensor:
    """For exported programs that name no layout."""
    sizes, layout = (out_features, in_features, block_n, block_k), _layout_of(weight, halved)
    return _quantized_gemm(XQ, weight, x_scale, weight_scale, bias, *sizes, out_dtype, layout)
