"""The GEMM ops whose operands are both MXFP4, MXFP8 or NVFP4. They sum in fp32, and give bf16.

FP4 codes are packed in pairs along K, in float4_e2m1fn_x2, uint8 or int8. Scales are blocked, as
the quantizers and `to_blocked` give them. Those of MXFP4 may also be plain: [rows, K / block].
"""

from typing import Any

from torch import Tensor

from genai_ops.ops.fakes import product
from genai_ops.ops.registry import op


def _grouped_product(a: Any) -> Tensor:
    y = product(a.XQ, a.WQ.mT)
    return y if a.WQ.dim() == 3 else y.new_empty((a.offsets.numel(), *y.shape))


@op(lambda a: product(a.XQ, a.WQ), output="output")
def f4f4bf16(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor | None = None,
    global_scale: Tensor | None = None,
    mxfp4_block_size: int = 32,
) -> Tensor:
    """Y = XQ WQᵀ, for XQ [..., K / 2] and WQ [N, K / 2]. Returns `output` if that is given.

    The operands are MXFP4, in blocks of 32 or 16. With `global_scale` they are NVFP4, and that one
    fp32 value, 1 / (g_x · g_w), multiplies the result.
    """


@op(_grouped_product, output="output")
def f4f4bf16_grouped_mm(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    output: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    """`f4f4bf16` on the groups of `torch._grouped_mm`, where `offsets` holds their ends.

    | XQ          | WQ, a transposed view | offsets cut                | result    |
    | [ΣM, K / 2] | [G, K / 2, N]         | M                          | [ΣM, N]   |
    | [M, ΣK / 2] | [ΣK / 2, N]           | K's elements, whole blocks | [G, M, N] |

    Each group's scales are blocked alone, and then joined. `global_scale` has a value for each
    group. Rows past the last group are zeros, or stay as they were in `output`.
    """


@op(lambda a: product(a.XQ, a.WQ))
def f4f4bf16_grouped_stacked(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    M_sizes: Tensor,
    global_scale: Tensor | None = None,
    starting_row_after_padding: Tensor | None = None,
    use_mx: bool = True,
) -> Tensor:
    """`f4f4bf16` on the next `M_sizes[g]` rows of XQ [ΣM, K / 2], for each of WQ [G, N, K / 2].

    `starting_row_after_padding`, of [G + 1], has the row where each group's `x_scale` starts. By
    default each follows the last, as the stacked quantizers give them. `use_mx` changes nothing:
    `global_scale`, with a value for each group, selects NVFP4. Rows past the last group are zeros.
    """


@op(lambda a: product(a.XQ, a.WQ), output="output")
def mx8mx4bf16(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, output: Tensor | None = None
) -> Tensor:
    """`f4f4bf16` for an MXFP8 XQ, of e4m3fn [..., K], and an MXFP4 WQ."""


@op(_grouped_product, output="output")
def mx8mx4bf16_grouped_mm(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    output: Tensor | None = None,
) -> Tensor:
    """`f4f4bf16_grouped_mm` for an MXFP8 XQ [ΣM, K] and an MXFP4 WQ [G, K / 2, N]."""


@op(_grouped_product, output="output")
def mx8mx8bf16_grouped_mm(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    output: Tensor | None = None,
    actual_num_tokens: int | None = None,
) -> Tensor:
    """Either form of `f4f4bf16_grouped_mm` for MXFP8 operands, whose K is not halved.

    `actual_num_tokens` is accepted for MSLK's callers. It changes nothing.
    """
