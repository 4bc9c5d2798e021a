"""The quantize ops. A value is `q * scale`; casts round to nearest even and saturate."""

import torch
from torch import Tensor

from genai_ops.ops.fakes import blocks, quantized
from genai_ops.ops.registry import op

TRITON_MODULES = (
    "fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm",
    "mslk.quantize.triton.fp8_quantize",
)
_TRITON_OPS = (*TRITON_MODULES, "torch.ops.triton")


@op(
    lambda a: quantized(a.a, a.a.shape[:-1], a.output_device, align_rows_to=a.align_rows_to),
    upstream=_TRITON_OPS,
)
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


@op(lambda a: list(quantized(a.input, a.input.shape[:-1], dtype=a.output_dtype)), is_random=True)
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
        output_dtype: Any FP8 dtype. The default is the device's own.
        stochastic_rounding: Round up or down at random, without bias. Follows `torch.manual_seed`.
    """


@op(lambda a: a.xq.new_empty(a.xq.shape, dtype=torch.bfloat16), upstream=TRITON_MODULES)
def dequantize_fp8_row(xq: Tensor, x_scale: Tensor) -> Tensor:
    """`xq * x_scale` in bf16, with one fp32 scale for each row."""


@op(lambda a: list(quantized(a.input, a.input.shape[1:])))
def quantize_fp8_per_col(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None
) -> list[Tensor]:
    """Quantize with a scale for each column: `[codes, scales of input.shape[1:]]`.

    `bs` is accepted for FBGEMM's callers. Here as there, every row counts.
    """


@op(lambda a: list(quantized(a.input, ())), is_random=True)
def quantize_fp8_per_tensor(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """Quantize with one scale: `[codes, 0-D scale]`.

    Args:
        input: bf16, fp16 or fp32, of any shape.
        bs: One integer. Only `input[:bs]` sets the scale, though all is quantized.
        scale_ub: One value that caps the largest magnitude; what is larger saturates.
        stochastic_rounding: Round up or down at random, without bias. Follows `torch.manual_seed`.
    """


@op(lambda a: quantized(a.input, ()), is_random=True)
def quantize_fp8_tensor(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    stochastic_rounding: bool = False,
    use_triton: bool = True,
) -> tuple[Tensor, Tensor]:
    """MSLK's `quantize_fp8_per_tensor`, whose largest magnitude has a floor of 1e-12, not 1/512.

    `use_triton` changes nothing.
    """


@op(lambda a: quantized(a.input, ())[1])
def get_fp8_per_tensor_scale(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None
) -> Tensor:
    """The scale that `quantize_fp8_per_tensor` would give."""


@op(lambda a: quantized(a.input, ())[0], is_random=True)
def quantize_fp8_per_tensor_fixed_scale(
    input: Tensor, scale: Tensor, bs: Tensor | None = None, stochatic_rounding: bool = False
) -> Tensor:
    """The codes of `input / scale`, where `scale` holds one fp32.

    `bs` changes nothing, and the last argument's spelling is FBGEMM's.
    """


@op(
    lambda a: quantized(a.x, blocks(a.x, a.block_m, a.block_k, a.k_major), a.output_device),
    upstream=_TRITON_OPS,
)
def quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | str | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    """Quantize `x`, seen as [M, K], with a scale for each block. Edge blocks may be partial.

    The scales are [⌈M / block_m⌉, ⌈K / block_k⌉], or the transpose of that without `k_major`.
    The other arguments are those of `quantize_fp8_row`.
    """


@op(
    lambda a: quantized(a.x, blocks(a.x, 1, a.group_size, a.k_major), a.output_device),
    upstream=_TRITON_OPS,
)
def quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
    use_triton: bool = True,
    output_device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_fp8_block` with blocks of 1 × `group_size`.

    `f8f8bf16_groupwise` needs `k_major=False`. With `m_sizes`, the scales keep their shape but are
    in the order that `f8f8bf16_groupwise_grouped` reads.
    """


@op(lambda a: a.xq.new_empty(a.xq.shape, dtype=torch.bfloat16), upstream=TRITON_MODULES)
def dequantize_fp8_block(
    xq: Tensor, x_scale: Tensor, block_m: int = 256, block_k: int = 256
) -> Tensor:
    """`xq * x_scale` in bf16, with the scales that `quantize_fp8_block` gives by default."""
