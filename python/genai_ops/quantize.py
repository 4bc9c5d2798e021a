"""The quantize ops. A value is `q * scale`; casts round to nearest even and saturate."""

import torch
from torch import Tensor

from genai_ops._schemas import ops


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | str | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = 1 / 512,
) -> tuple[Tensor, Tensor]:
    """Quantize each row of `a` to FP8. Returns the codes, and fp32 scales of `a.shape[:-1]`.

    Args:
        a: bf16, fp16 or fp32, [..., K].
        scale_ub: One value that caps each row's largest magnitude; what is larger saturates.
        zero_start_index_M: For `a` [..., M, K], each matrix's count of rows that hold data. The
            rest are never read, and become zeros.
        use_triton: Accepted for FBGEMM's callers. It changes nothing.
        output_device: Where the results go, if not to the device of `a`.
        align_rows_to: Pads the rows of codes with zeros, to a multiple of this.
        eps_opt: The floor of a row's largest magnitude. None means 1e-12.
    """
    return ops.quantize_fp8_row.default(
        a, scale_ub, zero_start_index_M, use_triton, output_device, align_rows_to, eps_opt
    )


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """Quantize each row of `input` to FP8. Returns `[codes, scales]`, as `quantize_fp8_row` does.

    Args:
        input: bf16, fp16 or fp32, [..., K].
        bs: Accepted for FBGEMM's callers. Here as there, every row is quantized.
        scale_ub: One value that caps each row's largest magnitude; what is larger saturates.
        output_dtype: Any FP8 dtype. The default is float8_e4m3fn.
        stochastic_rounding: Round up or down at random, without bias. Follows `torch.manual_seed`.
    """
    return ops.quantize_fp8_per_row.default(input, bs, scale_ub, output_dtype, stochastic_rounding)


def dequantize_fp8_row(xq: Tensor, x_scale: Tensor) -> Tensor:
    """`xq * x_scale` in bf16, with one fp32 scale for each row."""
    return ops.dequantize_fp8_row.default(xq, x_scale)
