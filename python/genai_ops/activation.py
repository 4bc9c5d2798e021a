"""The gated activation ops. `x0` and `x1` share a shape, and a dtype: bf16, fp16 or fp32."""

from torch import Tensor

from genai_ops._arrays import takes_arrays
from genai_ops._registry import ops


@takes_arrays
def silu_mul(x0: Tensor, x1: Tensor, valid_token_count: Tensor | None = None) -> Tensor:
    """`silu(x0) * x1`, computed in fp32 and rounded once to the inputs' dtype.

    Rows from `valid_token_count` on are not read, and become zeros.
    """
    return ops.silu_mul.default(x0, x1, valid_token_count)


@takes_arrays
def silu_mul_quant(
    x0: Tensor, x1: Tensor, scale_ub: Tensor | None = None, valid_token_count: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`silu_mul`, quantized from fp32 with a scale for each row. Returns the codes and the scales.

    `scale_ub` holds one value that caps each row's largest magnitude.
    """
    return ops.silu_mul_quant.default(x0, x1, scale_ub, valid_token_count)
