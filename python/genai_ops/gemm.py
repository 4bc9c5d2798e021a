"""The GEMM ops: Y = X · Wᵀ, with X [..., K] and W [N, K], summed in fp32 and rounded once."""

import torch
from torch import Tensor

from genai_ops import _core
from genai_ops._arrays import takes_arrays
from genai_ops._core import SHUFFLE_DEPTH, SHUFFLE_SIDE
from genai_ops._dtypes import FP8_DTYPES
from genai_ops._eager import are_unobserved
from genai_ops._registry import ops
from genai_ops._tensors import require_dense


@takes_arrays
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
    if are_unobserved(XQ, WQ, x_scale, w_scale, bias):
        return _core.f8f8bf16_rowwise(XQ, WQ, x_scale, w_scale, bias, bool(use_fast_accum))
    return ops.f8f8bf16_rowwise.default(XQ, WQ, x_scale, w_scale, bias, use_fast_accum)


@takes_arrays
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


@takes_arrays
def f8f8f16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """`f8f8bf16_rowwise` with an fp16 result."""
    if are_unobserved(XQ, WQ, x_scale, w_scale, bias):
        return _core.f8f8f16_rowwise(XQ, WQ, x_scale, w_scale, bias, bool(use_fast_accum))
    return ops.f8f8f16_rowwise.default(XQ, WQ, x_scale, w_scale, bias, use_fast_accum)


@takes_arrays
def bf16f8bf16_rowwise(
    X: Tensor, WQ: Tensor, w_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Weight-only FP8: Y = X (WQ · w_scale)ᵀ + bias, where X and Y are bf16."""
    if are_unobserved(X, WQ, w_scale, bias):
        return _core.bf16f8bf16_rowwise(X, WQ, w_scale, bias)
    return ops.bf16f8bf16_rowwise.default(X, WQ, w_scale, bias)


@takes_arrays
def bf16bf16bf16(X: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    """Y = X Wᵀ + bias, all in bf16, or in fp16 if X and W are.

    X [B, M, K] with W [B, N, K] is the batched form, whose bias is [N] or [B, N].
    """
    if are_unobserved(X, W, bias):
        return _core.bf16bf16bf16(X, W, bias)
    return ops.bf16bf16bf16.default(X, W, bias)


@takes_arrays
def f8f8bf16_rowwise_preshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """`f8f8bf16_rowwise`, where WQ comes from `ck_preshuffle`."""
    return ops.f8f8bf16_rowwise_preshuffle.default(XQ, WQ, x_scale, w_scale, bias, use_fast_accum)


@takes_arrays
def f8f8f16_rowwise_preshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """`f8f8f16_rowwise`, where WQ comes from `ck_preshuffle`."""
    return ops.f8f8f16_rowwise_preshuffle.default(XQ, WQ, x_scale, w_scale, bias, use_fast_accum)


@takes_arrays
def f8f8bf16_blockwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    block_m: int = 128,
    block_n: int = 128,
    block_k: int = 128,
) -> Tensor:
    """An FP8 GEMM with a scale for each block of XQ and of WQ, as `quantize_fp8_block` gives.

    `x_scale` is [⌈M / block_m⌉, ⌈K / block_k⌉] and `w_scale` is [⌈N / block_n⌉, ⌈K / block_k⌉].
    A `block_k` that is not a multiple of 64 costs a padded copy of both operands.
    """
    if are_unobserved(XQ, WQ, x_scale, w_scale):
        return _core.f8f8bf16_blockwise(XQ, WQ, x_scale, w_scale, block_m, block_n, block_k)
    return ops.f8f8bf16_blockwise.default(XQ, WQ, x_scale, w_scale, block_m, block_n, block_k)


@takes_arrays
def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """DeepSeek's FP8 GEMM: XQ is scaled in blocks of 1 × 128, and WQ in blocks of 128 × 128.

    The scales are K first, as the quantizers give with `k_major=False`: `x_scale` is
    [⌈K / 128⌉, M] and `w_scale` is [⌈K / 128⌉, ⌈N / 128⌉].
    """
    if are_unobserved(XQ, WQ, x_scale, w_scale):
        return _core.f8f8bf16_groupwise(XQ, WQ, x_scale, w_scale)
    return ops.f8f8bf16_groupwise.default(XQ, WQ, x_scale, w_scale)


@takes_arrays
def f8f8bf16_tensorwise(
    XQ: Tensor, WQ: Tensor, scale: float, use_fast_accum: bool = True
) -> Tensor:
    """Y = XQ WQᵀ · scale, in bf16. `scale` is the product of the two tensors' scales."""
    return ops.f8f8bf16_tensorwise.default(XQ, WQ, scale, use_fast_accum)


@takes_arrays
def f8f8bf16(XQ: Tensor, WQ: Tensor, scale: Tensor, use_fast_accum: bool = True) -> Tensor:
    """`f8f8bf16_tensorwise`, with the scale in an fp32 tensor of one value."""
    return ops.f8f8bf16.default(XQ, WQ, scale, use_fast_accum)


@takes_arrays
def i8i8bf16(XQ: Tensor, WQ: Tensor, scale: float, split_k: int = 1) -> Tensor:
    """Y = XQ WQᵀ · scale, in bf16, from int8 summed in int32.

    On an NVIDIA GPU, `split_k` slices of K run side by side. That changes no result.
    """
    return ops.i8i8bf16.default(XQ, WQ, scale, split_k)


@takes_arrays
def i8i8bf16_dynamic(XQ: Tensor, WQ: Tensor, scale: Tensor, split_k: int = 1) -> Tensor:
    """`i8i8bf16`, with the scale in an fp32 tensor of one value."""
    return ops.i8i8bf16_dynamic.default(XQ, WQ, scale, split_k)


@takes_arrays
def ck_preshuffle(src: Tensor, NXdl: int = 16) -> Tensor:
    """A copy of an FP8 weight [..., N, K], in the order that the `_preshuffle` ops read.

    That order has no room for a ragged edge, so a weight whose N is not a multiple of 16, or whose
    K is not one of 64, keeps its own order; the ops expect that.
    """
    if not isinstance(src, Tensor) or src.dtype not in FP8_DTYPES:
        kind = src.dtype if isinstance(src, Tensor) else type(src).__name__
        raise TypeError(f"ck_preshuffle: src must be an FP8 tensor, not {kind}")
    require_dense("ck_preshuffle", "src", src)
    if src.dim() < 2:
        raise ValueError(f"ck_preshuffle: src has shape {list(src.shape)}, but must be [..., N, K]")
    if NXdl != SHUFFLE_SIDE:
        raise ValueError(f"ck_preshuffle: NXdl is {NXdl}, but the ops read only {SHUFFLE_SIDE}")
    n, k = src.shape[-2:]
    ordered = src
    if n % SHUFFLE_SIDE == 0 and k % SHUFFLE_DEPTH == 0:
        squares = (n // SHUFFLE_SIDE, SHUFFLE_SIDE, k // SHUFFLE_SIDE, SHUFFLE_SIDE)
        ordered = src.reshape(*src.shape[:-2], *squares).transpose(-3, -2)
    return ordered.clone(memory_format=torch.contiguous_format).view(src.shape)
