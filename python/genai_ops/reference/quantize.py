"""The quantize references. The ops give the same bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from genai_ops._backends import default_fp8
from genai_ops.reference._layouts import spread_scales
from genai_ops.reference._rounding import cast, divisor, multiplier, round_randomly, row_amax


def quantize_fp8_row(
    a: Tensor,
    scale_ub: Tensor | None = None,
    zero_start_index_M: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | str | None = None,
    align_rows_to: int | None = None,
    eps_opt: float | None = 1 / 512,
) -> tuple[Tensor, Tensor]:
    x = a.float()
    if zero_start_index_M is not None:
        rows = torch.arange(a.shape[-2], device=a.device)
        is_padding = rows >= zero_start_index_M.reshape(*a.shape[:-2], 1)
        x = x.masked_fill(is_padding[..., None], 0)
    scale = divisor(row_amax(x), scale_ub, 1e-12 if eps_opt is None else eps_opt)
    scaled = F.pad(x / scale[..., None], (0, -a.shape[-1] % (align_rows_to or 1)))
    device = output_device or a.device
    return cast(scaled).to(device), scale.to(device)


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    dtype = output_dtype or default_fp8(input.device)
    scale = divisor(row_amax(input.float()), scale_ub, dtype=dtype)
    scaled = input.float() / scale[..., None]
    return [cast(round_randomly(scaled, dtype) if stochastic_rounding else scaled, dtype), scale]


def dequantize_fp8_row(xq: Tensor, x_scale: Tensor) -> Tensor:
    return (xq.float() * x_scale.reshape(*xq.shape[:-1], 1)).to(torch.bfloat16)


def quantize_fp8_per_col(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None
) -> list[Tensor]:
    scale = divisor(row_amax(input.float().movedim(0, -1)), scale_ub)
    return [cast(input.float() / scale), scale]


def quantize_fp8_per_tensor(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    scale = get_fp8_per_tensor_scale(input, bs, scale_ub)
    return [quantize_fp8_per_tensor_fixed_scale(input, scale, bs, stochastic_rounding), scale]


def quantize_fp8_tensor(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    stochastic_rounding: bool = False,
    use_triton: bool = True,
) -> tuple[Tensor, Tensor]:
    scale = divisor(_tensor_amax(input, bs), scale_ub, 1e-12)
    return quantize_fp8_per_tensor_fixed_scale(input, scale, bs, stochastic_rounding), scale


def _tensor_amax(input: Tensor, bs: Tensor | None) -> Tensor:
    return row_amax((input if bs is None else input[: int(bs)]).float().flatten())


def get_fp8_per_tensor_scale(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None
) -> Tensor:
    return divisor(_tensor_amax(input, bs), scale_ub)


def quantize_fp8_per_tensor_fixed_scale(
    input: Tensor, scale: Tensor, bs: Tensor | None = None, stochatic_rounding: bool = False
) -> Tensor:
    scaled = torch.atleast_1d(input).float() / scale.reshape(())
    return cast(round_randomly(scaled) if stochatic_rounding else scaled).reshape(input.shape)


def quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | str | None = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    m, k = x.shape[:-1].numel(), x.shape[-1]
    block_m, block_k = min(block_m, max(m, 1)), min(block_k, max(k, 1))
    padded = F.pad(x.float().reshape(m, k), (0, -k % block_k, 0, -m % block_m))
    blocks = padded.reshape(-(-m // block_m), block_m, -(-k // block_k), block_k)
    factor = multiplier(blocks.abs().amax(dim=(1, 3)), scale_ub)
    q = cast(x.float() * spread_scales(factor, x, block_m, block_k))
    scale = (factor if k_major else factor.T).reciprocal().contiguous()
    return q.to(output_device), scale.to(output_device)


def quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
    use_triton: bool = True,
    output_device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    q, scale = quantize_fp8_block(x, 1, group_size, scale_ub, True, output_device, k_major)
    if m_sizes is None:
        return q, scale
    by_row = scale if k_major else scale.T
    groups = by_row.split([*m_sizes.tolist(), len(by_row) - int(m_sizes.sum())])
    return q, torch.cat([group.T.flatten() for group in groups]).reshape(scale.shape)


def dequantize_fp8_block(
    xq: Tensor, x_scale: Tensor, block_m: int = 256, block_k: int = 256
) -> Tensor:
    return (xq.float() * spread_scales(x_scale, xq, block_m, block_k)).to(torch.bfloat16)
