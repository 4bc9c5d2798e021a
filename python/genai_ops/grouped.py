"""The batched and grouped GEMM ops. Each runs all its groups at once, however uneven they are.

Sizes and offsets are int32 or int64 tensors on the operands' device.
"""

from collections.abc import Sequence

from torch import Tensor

from genai_ops._arrays import takes_arrays
from genai_ops._registry import ops


@takes_arrays
def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """`f8f8bf16_rowwise` on XQ [B, M, K] and WQ [B, N, K], with a bias of [B, N] or [N].

    Returns bf16 [B, M, N], which is `output` if that is given.
    """
    return ops.f8f8bf16_rowwise_batched.default(
        XQ, WQ, x_scale, w_scale, bias, use_fast_accum, output
    )


@takes_arrays
def f8f8bf16_rowwise_grouped(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> list[Tensor]:
    """`f8f8bf16_rowwise` on each group of the lists. Groups may differ in M, N and K."""
    return ops.f8f8bf16_rowwise_grouped.default(XQ, WQ, x_scale, w_scale)


@takes_arrays
def f8f8bf16_rowwise_grouped_cat(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> Tensor:
    """`f8f8bf16_rowwise_grouped` for groups with one N, joined into [ΣM, N]."""
    return ops.f8f8bf16_rowwise_grouped_cat.default(XQ, WQ, x_scale, w_scale)


@takes_arrays
def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """Multiplies the next `M_sizes[g]` rows of XQ [ΣM, K] by WQ[g], for each of WQ [G, N, K].

    Returns bf16 [ΣM, N]. Rows past the last group are zeros. An empty group's weight is not read.
    """
    return ops.f8f8bf16_rowwise_grouped_stacked.default(XQ, WQ, x_scale, w_scale, M_sizes)


@takes_arrays
def f8f8bf16_rowwise_grouped_dynamic(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    zero_start_index_M: Tensor,
    zeroing_output_tensor: bool = True,
) -> Tensor:
    """Multiplies the first `zero_start_index_M[g]` rows of XQ [G, M, K] by WQ [G, N, K].

    Returns bf16 [G, M, N]. The other rows are zeros, or undefined without `zeroing_output_tensor`.
    """
    return ops.f8f8bf16_rowwise_grouped_dynamic.default(
        XQ, WQ, x_scale, w_scale, zero_start_index_M, zeroing_output_tensor
    )


@takes_arrays
def f8f8bf16_rowwise_grouped_mm(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, offsets: Tensor | None, output: Tensor
) -> Tensor:
    """The groups of `torch._grouped_mm`, where `offsets` holds their ends. Returns `output`.

    | XQ        | WQ        | offsets cut | output    |
    | [ΣM, K]   | [G, N, K] | M           | [ΣM, N]   |
    | [G, M, K] | [ΣN, K]   | N           | [M, ΣN]   |
    | [M, ΣK]   | [N, ΣK]   | K           | [G, M, N] |
    | [G, M, K] | [G, N, K] | None        | [G, M, N] |

    Each row has a scale; where K is cut, one for each group. What no group covers is not written.
    """
    return ops.f8f8bf16_rowwise_grouped_mm.default(XQ, WQ, x_scale, w_scale, offsets, output)


@takes_arrays
def f8f8bf16_groupwise_grouped(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """`f8f8bf16_groupwise` on groups stacked as in `f8f8bf16_rowwise_grouped_stacked`.

    `x_scale` comes from `quantize_fp8_group(x, m_sizes=M_sizes)`, and `w_scale` is
    [G, ⌈K / 128⌉, ⌈N / 128⌉].
    """
    return ops.f8f8bf16_groupwise_grouped.default(XQ, WQ, x_scale, w_scale, M_sizes)


@takes_arrays
def bf16bf16bf16_grouped(X: Sequence[Tensor], W: Sequence[Tensor]) -> list[Tensor]:
    """`bf16bf16bf16` on each group of the lists. Groups may differ in M, N and K."""
    return ops.bf16bf16bf16_grouped.default(X, W)


@takes_arrays
def bf16bf16bf16_grouped_cat(X: Sequence[Tensor], W: Sequence[Tensor]) -> Tensor:
    """`bf16bf16bf16_grouped` for groups with one N, joined into [ΣM, N]."""
    return ops.bf16bf16bf16_grouped_cat.default(X, W)


@takes_arrays
def bf16bf16bf16_grouped_stacked(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """`f8f8bf16_rowwise_grouped_stacked` in bf16, or in fp16 if X and W are.

    Given `out`, which may be flat, it returns that as [ΣM, N], and leaves its rows past the last
    group as they were. On an NVIDIA GPU the GEMM keeps to `num_sms` multiprocessors.
    """
    return ops.bf16bf16bf16_grouped_stacked.default(X, W, M_sizes, out, num_sms)


@takes_arrays
def bf16bf16bf16_grouped_dynamic(X: Tensor, W: Tensor, zero_start_index_M: Tensor) -> Tensor:
    """`f8f8bf16_rowwise_grouped_dynamic` in bf16. Rows of padding give zeros."""
    return ops.bf16bf16bf16_grouped_dynamic.default(X, W, zero_start_index_M)
