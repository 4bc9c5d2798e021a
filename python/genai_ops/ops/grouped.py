"""The batched and grouped GEMM ops. Each runs all its groups at once, however uneven they are.

Sizes and offsets are int32 or int64 tensors on the operands' device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.fakes import joined_products, product, products
from genai_ops.ops.registry import op


def _unflattened(a: Any) -> Tensor:
    """A flat `out` of the right size as [M, N], as MSLK allows. The core judges any other."""
    ranks = [getattr(each, "ndim", None) for each in (a.out, a.X, a.W)]
    if ranks == [1, 2, 3] and a.out.shape[0] == a.X.shape[0] * a.W.shape[1]:
        return a.out.view(a.X.shape[0], a.W.shape[1])
    return a.out


@op(lambda a: product(a.XQ, a.WQ), output="output")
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


@op(lambda a: products(a.XQ, a.WQ))
def f8f8bf16_rowwise_grouped(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> list[Tensor]:
    """`f8f8bf16_rowwise` on each group of the lists. Groups may differ in M, N and K."""


@op(lambda a: joined_products(a.XQ, a.WQ))
def f8f8bf16_rowwise_grouped_cat(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> Tensor:
    """`f8f8bf16_rowwise_grouped` for groups with one N, joined into [ΣM, N]."""


@op(lambda a: product(a.XQ, a.WQ))
def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """Multiplies the next `M_sizes[g]` rows of XQ [ΣM, K] by WQ[g], for each of WQ [G, N, K].

    Returns bf16 [ΣM, N]. Rows past the last group are zeros. An empty group's weight is not read.
    """


@op(lambda a: product(a.XQ, a.WQ))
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


@op(lambda _: None, output="output")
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


@op(lambda a: product(a.XQ, a.WQ))
def f8f8bf16_groupwise_grouped(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """`f8f8bf16_groupwise` on groups stacked as in `f8f8bf16_rowwise_grouped_stacked`.

    `x_scale` comes from `quantize_fp8_group(x, m_sizes=M_sizes)`, and `w_scale` is
    [G, ⌈K / 128⌉, ⌈N / 128⌉].
    """


@op(lambda a: product(a.XQ, a.WQ))
def f8f8bf16_groupwise_grouped_preshuffle(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """`f8f8bf16_groupwise_grouped`, with WQ from `preshuffle_b_mfma`."""


@op(lambda a: products(a.X, a.W))
def bf16bf16bf16_grouped(X: Sequence[Tensor], W: Sequence[Tensor]) -> list[Tensor]:
    """`bf16bf16bf16` on each group of the lists. Groups may differ in M, N and K."""


@op(lambda a: joined_products(a.X, a.W))
def bf16bf16bf16_grouped_cat(X: Sequence[Tensor], W: Sequence[Tensor]) -> Tensor:
    """`bf16bf16bf16_grouped` for groups with one N, joined into [ΣM, N]."""


@op(lambda a: product(a.X, a.W), output="out", output_view=_unflattened)
def bf16bf16bf16_grouped_stacked(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """`f8f8bf16_rowwise_grouped_stacked` in bf16, or in fp16 if X and W are.

    Given `out`, which may be flat, it returns that as [ΣM, N], and leaves its rows past the last
    group as they were. On an NVIDIA GPU the GEMM keeps to `num_sms` multiprocessors.
    """


@op(lambda a: product(a.X, a.W))
def bf16bf16bf16_grouped_dynamic(X: Tensor, W: Tensor, zero_start_index_M: Tensor) -> Tensor:
    """`f8f8bf16_rowwise_grouped_dynamic` in bf16. Rows of padding give zeros."""


@op(lambda a: product(a.X, a.W), output="out", output_view=_unflattened)
def bf16bf16bf16_grouped_grad(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    """The gradient of `bf16bf16bf16_grouped_stacked`'s input, [ΣM, K].

    X is the result's gradient [ΣM, N], and W is the weight's `permute(0, 2, 1)`, [G, K, N].
    """


@op(lambda a: a.X.new_empty(a.M_sizes.shape[0], a.X.shape[1], a.W.shape[1]), output="output")
def bf16bf16bf16_grouped_wgrad(
    X: Tensor,
    W: Tensor,
    M_sizes: Tensor,
    output: Tensor | None = None,
    output_accum: bool = False,
    num_sms: int | None = None,
) -> Tensor:
    """The gradient of `bf16bf16bf16_grouped_stacked`'s weight, [G, N, K]; 0 for an empty group.

    X is the result's gradient [ΣM, N], and W is the input [ΣM, K]. `output` is bf16 or fp16. With
    `output_accum` it is fp32, and the gradient is added to it.
    """


@op(lambda a: product(a.X, a.W, torch.float32), caller=lambda _: "grouped_gemm")
def _grouped_gemm_in_fp32(X: Tensor, W: Tensor, M_sizes: Tensor, bias: Tensor | None) -> Tensor:
    """`bf16bf16bf16_grouped_stacked` with a bias of [G, N], before the result is rounded."""


@op(lambda a: product(a.XQ, a.WQ), caller=lambda _: "grouped_gemm_fp8_rowwise")
def _grouped_gemm_fp8_rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor, use_fast_accum: bool
) -> Tensor:
    """`f8f8bf16_rowwise_grouped_stacked`, with a choice of accumulation."""
