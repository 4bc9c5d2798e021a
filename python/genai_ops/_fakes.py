"""Fake kernels: the shapes and dtypes of each op's results, for tracing. The core validates."""

from typing import Any

import torch
from torch import Tensor


def _product(x: Tensor, n: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], n), dtype=dtype)


def f8f8bf16_rowwise(XQ: Tensor, WQ: Tensor, *_: Any) -> Tensor:
    return _product(XQ, WQ.shape[0], torch.bfloat16)


def f8f8bf16_rowwise_out(*_: Any) -> None:
    """It has no result."""


def f8f8f16_rowwise(XQ: Tensor, WQ: Tensor, *_: Any) -> Tensor:
    return _product(XQ, WQ.shape[0], torch.float16)


def bf16bf16bf16(X: Tensor, W: Tensor, *_: Any) -> Tensor:
    return _product(X, W.shape[-2], torch.bfloat16)


bf16f8bf16_rowwise = f8f8bf16_rowwise


def _packed_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_features: int,
    *_: Any,
) -> Tensor:
    return _product(input, out_features, input.dtype)


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    device, alignment = output_device or a.device, align_rows_to or 1
    columns = (a.shape[-1] + alignment - 1) // alignment * alignment
    return (
        a.new_empty((*a.shape[:-1], columns), dtype=torch.float8_e4m3fn, device=device),
        a.new_empty(a.shape[:-1], dtype=torch.float32, device=device),
    )


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    *_: Any,
) -> list[Tensor]:
    return [
        input.new_empty(input.shape, dtype=output_dtype or torch.float8_e4m3fn),
        input.new_empty(input.shape[:-1], dtype=torch.float32),
    ]


def dequantize_fp8_row(xq: Tensor, x_scale: Tensor) -> Tensor:
    return xq.new_empty(xq.shape, dtype=torch.bfloat16)
