"""The GEMM ops: Y = X · Wᵀ, with X [..., K] and W [N, K], summed in fp32 and rounded once."""

import torch
from torch import Tensor

from genai_ops.ops.fakes import product
from genai_ops.ops.registry import op
from genai_ops.runtime import core
from genai_ops.runtime.arrays import takes_arrays
from genai_ops.runtime.dtypes import FP8_DTYPES
from genai_ops.runtime.tensors import require_dense


@op(lambda a: product(a.XQ, a.WQ))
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


@op(lambda _: None, writes=["output"])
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


@op(lambda a: product(a.XQ, a.WQ, torch.float16))
def f8f8f16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """`f8f8bf16_rowwise` with an fp16 result."""


@op(lambda a: product(a.X, a.WQ))
def bf16f8bf16_rowwise(
    X: Tensor, WQ: Tensor, w_scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Weight-only FP8: Y = X (WQ · w_scale)ᵀ + bias, where X and Y are bf16."""


@op(lambda a: product(a.X, a.W))
def bf16bf16bf16(X: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    """Y = X Wᵀ + bias, all in bf16, or in fp16 if X and W are.

    X [B, M, K] with W [B, N, K] is the batched form, whose bias is [N] or [B, N].
    """


@op(lambda a: product(a.XQ, a.WQ))
def f8f8bf16_rowwise_preshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """`f8f8bf16_rowwise`, where WQ comes from `ck_preshuffle`."""


@op(lambda a: product(a.XQ, a.WQ, torch.float16))
def f8f8f16_rowwise_preshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """`f8f8f16_rowwise`, where WQ comes from `ck_preshuffle`."""


@op(lambda a: product(a.XQ, a.WQ))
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


@op(lambda a: product(a.XQ, a.WQ))
def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """DeepSeek's FP8 GEMM: XQ is scaled in blocks of 1 × 128, and WQ in blocks of 128 × 128.

    The scales are K first, as the quantizers give with `k_major=False`: `x_scale` is
    [⌈K / 128⌉, M] and `w_scale` is [⌈K / 128⌉, ⌈N / 128⌉].
    """


@op(lambda a: product(a.XQ, a.WQ))
def f8f8bf16_tensorwise(
    XQ: Tensor, WQ: Tensor, scale: float, use_fast_accum: bool = True
) -> Tensor:
    """Y = XQ WQᵀ · scale, in bf16. `scale` is the product of the two tensors' scales."""


@op(lambda a: product(a.XQ, a.WQ))
def f8f8bf16(XQ: Tensor, WQ: Tensor, scale: Tensor, use_fast_accum: bool = True) -> Tensor:
    """`f8f8bf16_tensorwise`, with the scale in an fp32 tensor of one value."""


@op(lambda a: product(a.XQ, a.WQ))
def i8i8bf16(XQ: Tensor, WQ: Tensor, scale: float, split_k: int = 1) -> Tensor:
    """Y = XQ WQᵀ · scale, in bf16, from int8 summed in int32.

    On a GPU, `split_k` slices of K run side by side. That changes no result.
    """


@op(lambda a: product(a.XQ, a.WQ))
def i8i8bf16_dynamic(XQ: Tensor, WQ: Tensor, scale: Tensor, split_k: int = 1) -> Tensor:
    """`i8i8bf16`, with the scale in an fp32 tensor of one value."""


@takes_arrays
def ck_preshuffle(src: Tensor, NXdl: int = 16) -> Tensor:
    """A copy of an FP8 weight [..., N, K], in the order that the `_preshuffle` ops read.

    That order has no room for a ragged edge, so a weight whose N is not a multiple of 16, or whose
    K is not one of 64, keeps its own order; the ops expect that.
    """
    return _preshuffled("ck_preshuffle", src, NXdl)


@takes_arrays
def preshuffle_b_mfma(src: Tensor) -> Tensor:
    """`ck_preshuffle`, under MSLK's name for `f8f8bf16_groupwise_grouped_preshuffle`'s weight."""
    return _preshuffled("preshuffle_b_mfma", src, core.SHUFFLE_SIDE)


def _preshuffled(caller: str, src: Tensor, NXdl: int) -> Tensor:
    if not isinstance(src, Tensor) or src.dtype not in FP8_DTYPES:
        kind = src.dtype if isinstance(src, Tensor) else type(src).__name__
        raise TypeError(f"{caller}: src must be an FP8 tensor, not {kind}")
    require_dense(caller, "src", src)
    if src.dim() < 2:
        raise ValueError(f"{caller}: src has shape {list(src.shape)}, but must be [..., N, K]")
    side = core.SHUFFLE_SIDE
    if side != NXdl:
        raise ValueError(f"{caller}: NXdl is {NXdl}, but the ops read only {side}")
    n, k = src.shape[-2:]
    ordered = src
    if n % side == 0 and k % core.SHUFFLE_DEPTH == 0:
        squares = (n // side, side, k // side, side)
        ordered = src.reshape(*src.shape[:-2], *squares).transpose(-3, -2)
    return ordered.clone(memory_format=torch.contiguous_format).view(src.shape)
