"""The references of the INT4 GEMM ops and quantizers. No weight's value is rounded to bf16."""

from typing import Any

import torch
from torch import Tensor

from genai_ops import ops
from genai_ops.reference import _codes
from genai_ops.reference._layouts import group_slices
from genai_ops.reference._registry import reference_of
from genai_ops.reference.gemm import scaled_product
from genai_ops.reference.quantize import quantize_fp8_row


def _reversed_positives(codes: Tensor) -> Tensor:
    """The FP8 order holds 1 to 7 as 7 to 1."""
    return torch.where((codes >= 1) & (codes <= 7), 8 - codes, codes)


def _unshuffled(w: Tensor, for_fp8: bool = False) -> Tensor:
    codes = _codes.nibbles(w)
    places = _codes.shuffled_places(codes.shape[-2], codes.shape[-1], for_fp8, w.device)
    if places is None:
        return codes
    codes = codes.flatten(-2)[..., places]
    return _reversed_positives(codes) if for_fp8 else codes


def _weight(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    def spread(values: Tensor) -> Tensor:
        if values.dim() < codes.dim():
            values = values.unflatten(0, (len(codes), len(values) // max(len(codes), 1)))
        return _codes.along_k(values.mT, codes.shape[-1])

    if not codes.numel():
        return codes.double()
    return _codes.int4_values(codes) * spread(scale) + spread(zero)


def _fp8_weight(w: Tensor, table: Tensor) -> Tensor:
    values = _codes.int4_values(_unshuffled(w, for_fp8=True))
    scale = -table.float().reshape(*table.shape[:-2], table.shape[-1], 8)[..., 7]
    return _codes.to_e4m3(values * _codes.along_k(scale.mT, values.shape[-1]))


def _bf16_product(x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return scaled_product(x, _weight(codes, scale, zero)).bfloat16()


@reference_of(ops.bf16i4bf16_rowwise)
def bf16i4bf16_rowwise(a: Any) -> Tensor:
    return _bf16_product(a.X, _codes.nibbles(a.W), a.w_scale_group, a.w_zero_group)


@reference_of(ops.bf16i4bf16_shuffled)
def bf16i4bf16_shuffled(a: Any) -> Tensor:
    return _bf16_product(a.X, _unshuffled(a.W), a.w_scale_group, a.w_zero_group)


@reference_of(ops.bf16i4bf16_rowwise_batched)
def bf16i4bf16_rowwise_batched(a: Any) -> Tensor:
    return _bf16_product(a.X, _codes.nibbles(a.WQ), a.w_scale, a.w_zp)


@reference_of(ops.bf16i4bf16_shuffled_batched)
def bf16i4bf16_shuffled_batched(a: Any) -> Tensor:
    return _bf16_product(a.X, _unshuffled(a.WQ), a.w_scale, a.w_zp)


@reference_of(ops.bf16i4bf16_shuffled_grouped)
def bf16i4bf16_shuffled_grouped(a: Any) -> Tensor:
    w = _weight(_unshuffled(a.WQ), a.w_scale_group, a.w_zero_group)
    y = a.X.new_zeros((len(a.X), w.shape[1]))
    for g, rows in enumerate(group_slices(a.M_sizes)):
        y[rows] = scaled_product(a.X[rows], w[g])
    return y


@reference_of(ops.f8i4bf16_rowwise)
def f8i4bf16_rowwise(a: Any) -> Tensor:
    w = _weight(_codes.nibbles(a.WQ), a.w_scale, a.w_zp)
    return scaled_product(a.XQ, w, a.x_scale).bfloat16()


@reference_of(ops.f8i4bf16_shuffled)
def f8i4bf16_shuffled(a: Any) -> Tensor:
    return scaled_product(a.XQ, _fp8_weight(a.WQ, a.w_scale_group), a.x_scale, a.w_scale).bfloat16()


@reference_of(ops.f8i4bf16_shuffled_grouped)
def f8i4bf16_shuffled_grouped(a: Any) -> Tensor:
    y = a.XQ.new_zeros((len(a.XQ), a.WQ.shape[1]), dtype=torch.bfloat16)
    x_scale, w_scale = a.x_scale.flatten(), a.w_scale.reshape(a.WQ.shape[:2])
    for g, rows in enumerate(group_slices(a.M_sizes)):
        y[rows] = f8i4bf16_shuffled(
            a.XQ[rows], a.WQ[g], x_scale[rows], w_scale[g], a.w_scale_group[g]
        )
    return y


def _ends(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest, as [..., N, Kg]."""
    size = min(group_size, x.shape[-1]) or 1
    groups = x.float().reshape(*x.shape[:-1], x.shape[-1] // size, size)
    return groups.min(-1).values, groups.max(-1).values


@reference_of(ops.int4_row_quantize)
def int4_row_quantize(a: Any) -> tuple[Tensor, Tensor]:
    low, high = _ends(a.x, a.group_size)
    scale = torch.maximum(-low, high).clamp(min=1e-6) / 8
    steps = a.x.float() / _codes.along_k(scale, a.x.shape[-1]).float()
    return steps.round().nan_to_num(0).clamp(-8, 7).to(torch.int8), scale.mT.contiguous()


@reference_of(ops.int4_row_quantize_zp)
def int4_row_quantize_zp(a: Any) -> tuple[Tensor, Tensor, Tensor]:
    (low, high), k = _ends(a.x, a.group_size), a.x.shape[-1]
    scale = ((high - low).clamp(min=1e-6).double() / 15).float()
    steps = (a.x.float() - _codes.along_k(low, k).float()) / _codes.along_k(scale, k).float()
    codes = (steps.round().clamp(0, 15) - 8).nan_to_num(0).to(torch.int8)
    return codes, scale.mT.contiguous(), (low + 8 * scale).mT.contiguous()


@reference_of(ops.pack_int4)
def pack_int4(a: Any) -> Tensor:
    return _codes.packed(a.x).view(a.x.dtype)


@reference_of(ops.preshuffle_i4)
def preshuffle_i4(a: Any) -> tuple[Tensor, Tensor]:
    codes, for_fp8 = _codes.nibbles(a.WQ), a.w_scale.dtype == _codes.E4M3
    places = _codes.shuffled_places(codes.shape[-2], codes.shape[-1], for_fp8, codes.device)
    if places is not None:
        moved = torch.empty_like(codes).flatten(-2)
        moved[..., places] = _reversed_positives(codes) if for_fp8 else codes
        codes = moved.reshape(codes.shape)
    scale = a.w_scale.clone()
    if for_fp8:
        entries = torch.stack([q * scale.float() for q in range(-8, 0)], dim=-1)
        scale = _codes.to_e4m3(entries).reshape(*scale.shape[:-1], 8, scale.shape[-1])
    return _codes.packed(codes).view(a.WQ.dtype), scale


@reference_of(ops.quantize_int4_preshuffle)
def quantize_int4_preshuffle(a: Any) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    if a.dtype == "fp8":
        fp8_codes, row_scale = quantize_fp8_row(a.w)
        codes, scale = int4_row_quantize(fp8_codes, a.group_size)
        shuffled, table = preshuffle_i4(pack_int4(codes), _codes.to_e4m3(scale))
        return shuffled, (table, row_scale)
    if a.use_zp:
        codes, scale, zero = int4_row_quantize_zp(a.w, a.group_size)
    else:
        codes, scale = int4_row_quantize(a.w, a.group_size)
        zero = torch.zeros_like(scale)
    shuffled, scale = preshuffle_i4(pack_int4(codes), scale.bfloat16())
    return shuffled, (scale, zero.bfloat16())
