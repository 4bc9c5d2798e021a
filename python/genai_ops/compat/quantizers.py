"""The quantizers whose upstream signatures differ from ours."""

import torch
from torch import Tensor

from genai_ops import quantize


def triton_quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = 1 / 512,
) -> tuple[Tensor, Tensor]:
    return quantize.quantize_fp8_row(
        a, scale_ub, zero_start_index_M, align_rows_to=align_rows_to, eps_opt=eps_opt
    )


def triton_quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    return quantize.quantize_fp8_block(x, block_m, block_k, scale_ub, k_major=k_major)


def triton_quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    return quantize.quantize_fp8_group(x, group_size, scale_ub, m_sizes, k_major)


def quantize_fp8_tensor(a: Tensor, use_triton: bool = True) -> tuple[Tensor, Tensor]:
    return quantize.quantize_fp8_tensor(a)


def triton_quantize_fp8_tensor(a: Tensor) -> tuple[Tensor, Tensor]:
    return quantize.quantize_fp8_tensor(a)


_library = torch.library.Library("genai_ops", "FRAGMENT")
_library.define("_mslk_quantize_fp8_tensor(Tensor a, bool use_triton=True) -> (Tensor, Tensor)")
_library.impl("_mslk_quantize_fp8_tensor", quantize_fp8_tensor, "CompositeImplicitAutograd")
