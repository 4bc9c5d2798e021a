"""The GEMM ops: Y = X · Wᵀ, with X [..., K] and W [N, K], summed in fp32 and rounded once."""

from torch import Tensor

from genai_ops._schemas import ops


def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """Y = (XQ · x_scale) (WQ · w_scale)ᵀ + bias, in bf16.

    XQ and WQ may each have any FP8 dtype. The scales are fp32, one for each row, in any shape.
    `bias` is [N], in bf16, fp16 or fp32. The CPU sums in full fp32 whatever `use_fast_accum` says.
    """
    return ops.f8f8bf16_rowwise.default(XQ, WQ, x_scale, w_scale, bias, use_fast_accum)


def f8f8bf16_rowwise_out(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> None:
    """`f8f8bf16_rowwise`, written into `output`, which is bf16 [..., N] with any strides."""
    ops.f8f8bf16_rowwise_out.default(XQ, WQ, x_scale, w_scale, output, bias, use_fast_accum)


def f8f8f16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """`f8f8bf16_rowwise` with an fp16 result."""
    return ops.f8f8f16_rowwise.default(XQ, WQ, x_scale, w_scale, bias, use_fast_accum)


def bf16f8bf16_rowwise(
    X: Tensor, WQ: Tensor, w_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Weight-only FP8: Y = X (WQ · w_scale)ᵀ + bias, where X and Y are bf16."""
    return ops.bf16f8bf16_rowwise.default(X, WQ, w_scale, bias)


def bf16bf16bf16(X: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    """Y = X Wᵀ + bias, all in bf16.

    X [B, M, K] with W [B, N, K] is the batched form, whose bias is [N] or [B, N].
    """
    return ops.bf16bf16bf16.default(X, W, bias)
