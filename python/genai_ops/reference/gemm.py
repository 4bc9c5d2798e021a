"""The GEMM references. They sum in fp64, which no autocast or matmul precision setting lowers."""

import math
from typing import Any

import torch
from torch import Tensor

from genai_ops import ops
from genai_ops.reference._layouts import spread_scales
from genai_ops.reference._registry import reference_of


def scaled_product(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """What every GEMM op computes, in fp32, before its one rounding."""
    y = (x.double() @ w.double().mT).float()
    if x_scale is not None:
        y = y * x_scale.reshape(*x.shape[:-1], 1)
    if w_scale is not None:
        y = y * (w_scale if w.dim() == 3 else w_scale.flatten())
    if bias is not None:
        n = y.shape[-1]
        y = y + (bias.flatten() if bias.numel() == n else bias.reshape(len(w), 1, n)).float()
    return y


def _int32_product(x: Tensor, w: Tensor) -> Tensor:
    return (x.double() @ w.double().T).long().int()


def unshuffled(w: Tensor) -> Tensor:
    *leading, n, k = w.shape
    if n % 16 or k % 64:
        return w
    pieces = w.reshape(math.prod(leading) * n // 16, k // 64, 4, 16, 16)
    return pieces.permute(0, 3, 1, 2, 4).reshape(w.shape)


@reference_of(ops.f8f8bf16_rowwise)
def f8f8bf16_rowwise(a: Any) -> Tensor:
    return scaled_product(a.XQ, a.WQ, a.x_scale, a.w_scale, a.bias).to(torch.bfloat16)


@reference_of(ops.f8f8bf16_rowwise_out)
def f8f8bf16_rowwise_out(a: Any) -> None:
    a.output.copy_(f8f8bf16_rowwise(a.XQ, a.WQ, a.x_scale, a.w_scale, a.bias))


@reference_of(ops.f8f8f16_rowwise)
def f8f8f16_rowwise(a: Any) -> Tensor:
    return scaled_product(a.XQ, a.WQ, a.x_scale, a.w_scale, a.bias).to(torch.float16)


@reference_of(ops.bf16f8bf16_rowwise)
def bf16f8bf16_rowwise(a: Any) -> Tensor:
    return scaled_product(a.X, a.WQ, w_scale=a.w_scale, bias=a.bias).to(torch.bfloat16)


@reference_of(ops.bf16bf16bf16)
def bf16bf16bf16(a: Any) -> Tensor:
    return scaled_product(a.X, a.W, bias=a.bias).to(a.X.dtype)


@reference_of(ops.f8f8bf16_rowwise_preshuffle)
def f8f8bf16_rowwise_preshuffle(a: Any) -> Tensor:
    return f8f8bf16_rowwise(a.XQ, unshuffled(a.WQ), a.x_scale, a.w_scale, a.bias)


@reference_of(ops.f8f8f16_rowwise_preshuffle)
def f8f8f16_rowwise_preshuffle(a: Any) -> Tensor:
    return f8f8f16_rowwise(a.XQ, unshuffled(a.WQ), a.x_scale, a.w_scale, a.bias)


@reference_of(ops.f8f8bf16_blockwise)
def f8f8bf16_blockwise(a: Any) -> Tensor:
    x = a.XQ.double() * spread_scales(a.x_scale, a.XQ, a.block_m, a.block_k)
    w = a.WQ.double() * spread_scales(a.w_scale, a.WQ, a.block_n, a.block_k)
    return scaled_product(x, w).to(torch.bfloat16)


@reference_of(ops.f8f8bf16_groupwise)
def f8f8bf16_groupwise(a: Any) -> Tensor:
    along = -(-a.WQ.shape[1] // 128)
    x_scale = a.x_scale.reshape(along, a.XQ.shape[:-1].numel())
    w_scale = a.w_scale.reshape(along, -(-len(a.WQ) // 128))
    return f8f8bf16_blockwise(a.XQ, a.WQ, x_scale.T, w_scale.T, 1, 128, 128)


@reference_of(ops.f8f8bf16_tensorwise)
def f8f8bf16_tensorwise(a: Any) -> Tensor:
    return (scaled_product(a.XQ, a.WQ) * a.scale).to(torch.bfloat16)


@reference_of(ops.f8f8bf16)
def f8f8bf16(a: Any) -> Tensor:
    return (scaled_product(a.XQ, a.WQ) * a.scale.reshape(())).to(torch.bfloat16)


@reference_of(ops.i8i8bf16)
def i8i8bf16(a: Any) -> Tensor:
    return (_int32_product(a.XQ, a.WQ).float() * a.scale).to(torch.bfloat16)


@reference_of(ops.i8i8bf16_dynamic)
def i8i8bf16_dynamic(a: Any) -> Tensor:
    return (_int32_product(a.XQ, a.WQ).float() * a.scale.reshape(())).to(torch.bfloat16)


@reference_of(ops.ck_preshuffle)
def ck_preshuffle(a: Any) -> Tensor:
    *leading, n, k = a.src.shape
    if n % 16 or k % 64:
        return a.src.clone()
    pieces = a.src.reshape(math.prod(leading) * n // 16, 16, k // 64, 4, 16)
    return pieces.permute(0, 2, 3, 1, 4).reshape(a.src.shape)


@reference_of(ops.preshuffle_b_mfma)
def preshuffle_b_mfma(a: Any) -> Tensor:
    return ck_preshuffle(a.src)
