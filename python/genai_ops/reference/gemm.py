"""The GEMM references. They sum in fp64, which no autocast or matmul precision setting lowers."""

import math

import torch
from torch import Tensor

from genai_ops.reference._layouts import spread_scales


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


def _unshuffled(w: Tensor) -> Tensor:
    n, k = w.shape
    if n % 16 or k % 64:
        return w
    return w.reshape(n // 16, k // 64, 4, 16, 16).permute(0, 3, 1, 2, 4).reshape(n, k)


def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    return scaled_product(XQ, WQ, x_scale, w_scale, bias).to(torch.bfloat16)


def f8f8bf16_rowwise_out(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> None:
    output.copy_(f8f8bf16_rowwise(XQ, WQ, x_scale, w_scale, bias))


def f8f8f16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    return scaled_product(XQ, WQ, x_scale, w_scale, bias).to(torch.float16)


def bf16f8bf16_rowwise(
    X: Tensor, WQ: Tensor, w_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    return scaled_product(X, WQ, w_scale=w_scale, bias=bias).to(torch.bfloat16)


def bf16bf16bf16(X: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    return scaled_product(X, W, bias=bias).to(X.dtype)


def f8f8bf16_rowwise_preshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    return f8f8bf16_rowwise(XQ, _unshuffled(WQ), x_scale, w_scale, bias)


def f8f8f16_rowwise_preshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    return f8f8f16_rowwise(XQ, _unshuffled(WQ), x_scale, w_scale, bias)


def f8f8bf16_blockwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    block_m: int = 128,
    block_n: int = 128,
    block_k: int = 128,
) -> Tensor:
    x = XQ.double() * spread_scales(x_scale, XQ, block_m, block_k)
    w = WQ.double() * spread_scales(w_scale, WQ, block_n, block_k)
    return scaled_product(x, w).to(torch.bfloat16)


def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    along = -(-WQ.shape[1] // 128)
    x_scale = x_scale.reshape(along, XQ.shape[:-1].numel())
    w_scale = w_scale.reshape(along, -(-len(WQ) // 128))
    return f8f8bf16_blockwise(XQ, WQ, x_scale.T, w_scale.T, 1, 128, 128)


def f8f8bf16_tensorwise(
    XQ: Tensor, WQ: Tensor, scale: float, use_fast_accum: bool = True
) -> Tensor:
    return (scaled_product(XQ, WQ) * scale).to(torch.bfloat16)


def f8f8bf16(XQ: Tensor, WQ: Tensor, scale: Tensor, use_fast_accum: bool = True) -> Tensor:
    return (scaled_product(XQ, WQ) * scale.reshape(())).to(torch.bfloat16)


def i8i8bf16(XQ: Tensor, WQ: Tensor, scale: float, split_k: int = 1) -> Tensor:
    return (_int32_product(XQ, WQ).float() * scale).to(torch.bfloat16)


def i8i8bf16_dynamic(XQ: Tensor, WQ: Tensor, scale: Tensor, split_k: int = 1) -> Tensor:
    return (_int32_product(XQ, WQ).float() * scale.reshape(())).to(torch.bfloat16)


def ck_preshuffle(src: Tensor, NXdl: int = 16) -> Tensor:
    *leading, n, k = src.shape
    if n % 16 or k % 64:
        return src.clone()
    pieces = src.reshape(math.prod(leading) * n // 16, 16, k // 64, 4, 16)
    return pieces.permute(0, 2, 3, 1, 4).reshape(src.shape)
