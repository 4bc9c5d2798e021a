"""The references of the MXFP4, MXFP8 and NVFP4 quantizers, and of their helpers."""

import math
from typing import Any

import torch
from torch import Tensor

from genai_ops import ops
from genai_ops.ops.storage_types import E8M0, FP4_PAIRS
from genai_ops.reference import _codes, _microscaling
from genai_ops.reference._layouts import group_slices
from genai_ops.reference._microscaling import as_matrix
from genai_ops.reference._registry import reference_of


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.itemsize == 1 else x


@reference_of(ops.to_blocked)
def to_blocked(a: Any) -> Tensor:
    *leading, rows, columns = a.x.shape
    blocked = _bits(a.x).new_zeros((*leading, _codes.blocked_size(rows, columns)))
    blocked[..., _codes.blocked_places(rows, columns, a.x.device)] = _bits(a.x)
    return blocked.view(a.x.dtype)


@reference_of(ops.from_blocked)
def from_blocked(a: Any) -> Tensor:
    *leading, rows, columns = a.original_shape
    blocked = _bits(a.x).reshape(*leading, _codes.blocked_size(rows, columns))
    return blocked[..., _codes.blocked_places(rows, columns, a.x.device)].view(a.x.dtype)


def _like(codes: Tensor, x: Tensor) -> Tensor:
    return codes.reshape(*x.shape[:-1], codes.shape[-1])


def _stacked(codes: Tensor, scale: Tensor, m_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Blocks each group's plain scales alone, and clears the rows that are in no group."""
    joined = torch.cat([to_blocked(scale[rows]) for rows in group_slices(m_sizes)])
    room = scale.new_zeros((len(scale) + 127 * len(m_sizes), _codes.round_up(scale.shape[1], 4)))
    room.view(-1)[: len(joined)] = joined
    codes[int(m_sizes.sum()) :] = 0
    return codes, room


@reference_of(ops.triton_quantize_mx4_unpack)
def triton_quantize_mx4_unpack(a: Any) -> tuple[Tensor, Tensor]:
    mode = ops.RoundingMode.stochastic if a.stochastic_casting else a.rounding_mode
    codes, scale = _microscaling.mxfp4(as_matrix(a.input), a.group_size, mode, a.seed)
    return _like(codes, a.input), to_blocked(scale).view(torch.int8)


@reference_of(ops.triton_quantize_mx4)
def triton_quantize_mx4(a: Any) -> tuple[Tensor, Tensor]:
    return triton_quantize_mx4_unpack(a.input, rounding_mode=a.rounding_mode, seed=a.seed)


@reference_of(ops.quantize_mx4_stacked)
def quantize_mx4_stacked(a: Any) -> tuple[Tensor, Tensor]:
    plain = _microscaling.mxfp4(as_matrix(a.x), a.group_size, a.rounding_mode, a.seed)
    codes, scale = _stacked(*plain, a.m_sizes)
    return codes, scale.flatten().view(torch.int8)


@reference_of(ops.triton_quantize_nvfp4)
def triton_quantize_nvfp4(a: Any) -> tuple[Tensor, Tensor]:
    codes, scale = _microscaling.nvfp4(as_matrix(a.x), a.global_scale, a.use_e8m0_scale)
    shape = _codes.round_up(len(scale), 128), _codes.round_up(scale.shape[1], 4)
    return _like(codes, a.x).view(FP4_PAIRS), to_blocked(scale).reshape(shape)


@reference_of(ops.nvfp4_quantize_stacked)
def nvfp4_quantize_stacked(a: Any) -> tuple[Tensor, Tensor]:
    x = as_matrix(a.input)
    codes, scale = _microscaling.nvfp4(x, None)
    for rows, g in zip(group_slices(a.m_sizes), a.global_scale.flatten(), strict=True):
        codes[rows], scale[rows] = _microscaling.nvfp4(x[rows], g)
    codes, scale = _stacked(codes, _bits(scale), a.m_sizes)
    return codes.view(FP4_PAIRS), scale.view(_codes.E4M3)


@reference_of(ops.to_mxfp8)
def to_mxfp8(a: Any) -> tuple[Tensor, Tensor]:
    codes, scale = _microscaling.mxfp8(as_matrix(a.data_hp), a.block_size)
    return _like(scale, a.data_hp).view(E8M0), _like(codes, a.data_hp)


@reference_of(ops.global_scale_nvfp4)
def global_scale_nvfp4(a: Any) -> Tensor:
    return _microscaling.global_scale(a.x)


@reference_of(ops.calculate_group_max)
def calculate_group_max(a: Any) -> tuple[Tensor, Tensor]:
    x, count = as_matrix(a.input), len(a.m_sizes)
    scales = x.new_full((count,), torch.finfo(torch.float32).max)
    groups = x.new_full((len(x),), count, dtype=torch.int64)
    for g, rows in enumerate(group_slices(a.m_sizes)):
        if rows.stop > rows.start:
            scales[g], groups[rows] = _microscaling.global_scale(x[rows]), g
    return scales, groups


@reference_of(ops.fp4_to_float)
def fp4_to_float(a: Any) -> Tensor:
    return _codes.e2m1_values(_codes.nibbles(a.x)).float()


def _scale_matrix(a: Any) -> tuple[int, int]:
    *leading, pairs = a.input_quantized.shape
    return math.prod(leading), 2 * pairs // a.group_size


def _dequantized(codes: Tensor, scale: Tensor) -> Tensor:
    values = fp4_to_float(codes)
    return (values * _codes.along_k(scale, values.shape[-1]).float().view(values.shape)).bfloat16()


@reference_of(ops.dequantize_mx4)
def dequantize_mx4(a: Any) -> Tensor:
    rows, columns = _scale_matrix(a)
    is_plain = a.scale.shape == (*a.input_quantized.shape[:-1], columns)
    if a.scale.dtype == torch.int8 and _codes.blocked_size(rows, columns) == rows * columns:
        is_plain = False
    scale = a.scale if is_plain else from_blocked(a.scale, (rows, columns))
    return _dequantized(a.input_quantized, _codes.e8m0_values(scale))


@reference_of(ops.dequantize_nvfp4)
def dequantize_nvfp4(a: Any) -> Tensor:
    scale = from_blocked(a.scale, _scale_matrix(a)).view(_codes.E4M3).float()
    g = 1 if a.global_scale is None else a.global_scale.reshape(())
    return _dequantized(a.input_quantized, scale / g)
