"""The GEMM references. They sum in fp64, which no autocast or matmul precision setting lowers."""

import torch
from torch import Tensor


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
        y = y * w_scale.flatten()
    if bias is not None:
        y = y + (bias if bias.dim() == 1 else bias[:, None, :]).float()
    return y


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
    return scaled_product(X, W, bias=bias).to(torch.bfloat16)
