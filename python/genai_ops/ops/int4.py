"""The GEMM ops whose weight is INT4: int8 [N, K / 2], with element 2i in byte i's low nibble.

A code is in two's complement. A kernel may round a weight's value to bf16, and sums in fp32.
"""

from torch import Tensor

from genai_ops.ops.fakes import product
from genai_ops.ops.registry import op


@op(lambda a: product(a.X, a.W))
def bf16i4bf16_rowwise(X: Tensor, W: Tensor, w_scale_group: Tensor, w_zero_group: Tensor) -> Tensor:
    """Y = X (W · scale + zero)ᵀ, where X [..., K] and Y [..., N] are bf16.

    Scales and zeros are [Kg, N], in bf16, fp16 or fp32, for Kg groups along K. A group may have any
    even size, but one that is not a multiple of 16 costs a padded copy of both operands.
    """


@op(lambda a: product(a.X, a.W))
def bf16i4bf16_shuffled(
    X: Tensor, W: Tensor, w_scale_group: Tensor, w_zero_group: Tensor
) -> Tensor:
    """`bf16i4bf16_rowwise`, where W comes from `preshuffle_i4`. Groups are multiples of 16."""


@op(lambda a: product(a.X, a.WQ))
def bf16i4bf16_rowwise_batched(X: Tensor, WQ: Tensor, w_scale: Tensor, w_zp: Tensor) -> Tensor:
    """`bf16i4bf16_rowwise` on X [B, M, K] and WQ [B, N, K / 2].

    `w_scale` and `w_zp`, which is the float zero, are [B, Kg, N] or [B · Kg, N].
    """


@op(lambda a: product(a.X, a.WQ))
def bf16i4bf16_shuffled_batched(X: Tensor, WQ: Tensor, w_scale: Tensor, w_zp: Tensor) -> Tensor:
    """`bf16i4bf16_rowwise_batched`, where WQ comes from `preshuffle_i4`."""


@op(lambda a: product(a.X, a.WQ))
def bf16i4bf16_shuffled_grouped(
    X: Tensor, WQ: Tensor, w_scale_group: Tensor, w_zero_group: Tensor, M_sizes: Tensor
) -> Tensor:
    """`bf16i4bf16_shuffled` on the next `M_sizes[g]` rows of X [ΣM, K], for each WQ[g].

    Scales and zeros are [G, Kg, N]. Rows past the last group give zeros.
    """


@op(lambda a: product(a.XQ, a.WQ))
def f8i4bf16_rowwise(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, w_zp: Tensor
) -> Tensor:
    """`bf16i4bf16_rowwise` for an XQ of any FP8 dtype, with an fp32 scale for each row."""


@op(lambda a: product(a.XQ, a.WQ))
def f8i4bf16_shuffled(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, w_scale_group: Tensor
) -> Tensor:
    """Y = (XQ · x_scale) (e4m3(WQ · s) · w_scale)ᵀ in bf16, with fp32 scales for the rows.

    WQ and `w_scale_group`, the [Kg, 8, N] table of each group's s, come from `preshuffle_i4`.
    """


@op(lambda a: product(a.XQ, a.WQ))
def f8i4bf16_shuffled_grouped(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, w_scale_group: Tensor, M_sizes: Tensor
) -> Tensor:
    """`f8i4bf16_shuffled` on the next `M_sizes[g]` rows of XQ [ΣM, K], for each WQ[g].

    `w_scale` is [G, N] and the table is [G, Kg, 8, N]. Rows past the last group give zeros.
    """
