"""Quantizes, packs and preshuffles the weights of the INT4 GEMM ops.

A weight is prepared once, so these are plain torch. Each takes a stack of weights too.
"""

from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.checks import refuse_shape, require_multiple, require_tensor
from genai_ops.ops.codes import joined_nibbles, split_nibbles
from genai_ops.ops.quantize import quantize_fp8_row
from genai_ops.ops.registry import op
from genai_ops.runtime import core
from genai_ops.runtime.arrays import takes_arrays
from genai_ops.runtime.dtypes import FLOAT_DTYPES, FP8_DTYPES

TABLE_ENTRIES = 8
_E4M3, _BYTES = torch.float8_e4m3fn, (torch.int8, torch.uint8)
_SMALLEST_RANGE = 1e-6
_TILE_ROWS = 16


def _groups(caller: str, name: str, x: Tensor, group_size: int, unit: int = 2) -> tuple[int, int]:
    """The count and the size of the groups along K. A K below `group_size` is one group."""
    require_multiple(caller, "group_size", group_size, unit)
    if x.dim() < 2:
        refuse_shape(caller, name, x, "must be [..., N, K]")
    k = x.shape[-1]
    size = k if 0 < k < group_size and k % unit == 0 else group_size
    if k % size:
        refuse_shape(caller, name, x, f"K must be a multiple of group_size, which is {group_size}")
    return k // size, size


def _in_groups(caller: str, x: Tensor, group_size: int) -> Tensor:
    require_tensor(caller, "x", x, (*FLOAT_DTYPES, *FP8_DTYPES))
    return x.detach().float().unflatten(-1, _groups(caller, "x", x, group_size))


def _k_first(values: Tensor) -> Tensor:
    """[..., N, Kg, 1] as [..., Kg, N]."""
    return values[..., 0].mT.contiguous()


def _codes(steps: Tensor) -> Tensor:
    """A NaN has no code. Its group's scale is NaN too, and carries it."""
    return steps.nan_to_num(0).clamp(-8, 7).flatten(-2).to(torch.int8).contiguous()


@takes_arrays
def int4_row_quantize(x: Tensor, group_size: int = 128) -> tuple[Tensor, Tensor]:
    """Quantizes [N, K] to `q * scale`. Returns unpacked int8 [N, K], and fp32 [Kg, N]."""
    groups = _in_groups("int4_row_quantize", x, group_size)
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_RANGE) / 8
    return _codes((groups / scale).round()), _k_first(scale)


@takes_arrays
def int4_row_quantize_zp(x: Tensor, group_size: int = 128) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes [N, K] to `q * scale + zero`, whose ends are each group's least and greatest.

    Returns unpacked int8 [N, K], then the scales and the zeros, both fp32 [Kg, N].
    """
    groups = _in_groups("int4_row_quantize_zp", x, group_size)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    # On a GPU, torch would multiply by a Python number's reciprocal, and give other bits.
    scale = (high - low).clamp(min=_SMALLEST_RANGE) / torch.full_like(low, 15)
    return _codes(((groups - low) / scale).round() - 8), _k_first(scale), _k_first(low + 8 * scale)


@takes_arrays
def pack_int4(x: Tensor) -> Tensor:
    """The low nibbles of int8 [N, K] as [N, K / 2], with element 2i in the low half of byte i."""
    require_tensor("pack_int4", "x", x, _BYTES)
    if x.dim() == 0 or x.shape[-1] % 2:
        refuse_shape("pack_int4", "x", x, "must be [..., K], with an even K")
    return joined_nibbles(x).contiguous().view(x.dtype)


def _shuffled(packed: Tensor, for_fp8: bool) -> Tensor:
    """The conditions are those of `can_shuffle`, in core/mixed.h."""
    n, k, depth = packed.shape[-2], 2 * packed.shape[-1], 32 if for_fp8 else 16
    if n % _TILE_ROWS or k % depth or not packed.numel():
        return packed.clone(memory_format=torch.contiguous_format)
    codes = split_nibbles(packed)
    if for_fp8:
        codes = torch.where((codes > 0) & (codes < 8), 8 - codes, codes)
    # A tile's rows are 2 halves of 8, and its depth is 2 halves of 4 threads' runs.
    tiles = codes.reshape(-1, n // _TILE_ROWS, 2, 8, k // depth, 2, 4, depth // 8)
    within_a_thread = (5, 2, 7) if for_fp8 else (7, 5, 2)
    ordered = tiles.permute(0, 4, 1, 3, 6, *within_a_thread).flatten()
    return joined_nibbles(ordered).view(packed.dtype).view(packed.shape)


def _table_shape(scale: Tensor) -> tuple[int, ...]:
    return (*scale.shape[:-1], TABLE_ENTRIES, scale.shape[-1])


def _preshuffled(a: Any) -> tuple[Tensor, Tensor]:
    shape = _table_shape(a.w_scale) if a.w_scale.dtype == _E4M3 else a.w_scale.shape
    return a.WQ.new_empty(a.WQ.shape), a.w_scale.new_empty(shape)


@op(_preshuffled, in_python=True)
def preshuffle_i4(WQ: Tensor, w_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Copies of a packed weight [N, K / 2] and its scales [Kg, N], for the `_shuffled` ops.

    Scales of bf16 choose the order for the `bf16i4` ops. Those of e4m3fn choose the order for the
    `f8i4` ops, and become a table of [Kg, 8, N]. A weight whose N is not a multiple of 16, or whose
    K is not one of 16 (32 for FP8), keeps its own order; the ops expect that.
    """
    caller = "preshuffle_i4"
    require_tensor(caller, "WQ", WQ, _BYTES)
    require_tensor(caller, "w_scale", w_scale, (torch.bfloat16, _E4M3))
    if WQ.dim() < 2:
        refuse_shape(caller, "WQ", WQ, "must be [..., N, K / 2]")
    if w_scale.dim() < 2 or w_scale.shape[-1] != WQ.shape[-2]:
        need = f"WQ {list(WQ.shape)} needs [..., Kg, {WQ.shape[-2]}]"
        refuse_shape(caller, "w_scale", w_scale, need)
    if w_scale.dtype != _E4M3:
        return _shuffled(WQ, False), w_scale.detach().clone(memory_format=torch.contiguous_format)
    # Its memory is [Kg, N, 8], despite its shape.
    entries = w_scale.detach().float()[..., None] * torch.arange(-8, 0, device=w_scale.device)
    largest = torch.finfo(_E4M3).max
    table = entries.clamp(-largest, largest).to(_E4M3).contiguous()
    return _shuffled(WQ, True), table.view(_table_shape(w_scale))


@takes_arrays
def quantize_int4_preshuffle(
    w: Tensor, group_size: int = 128, dtype: str = "fp8", use_zp: bool = True
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Quantizes, packs and preshuffles [..., N, K], for activations of `dtype`.

    "bf16" gives `(WQ, (scale, zero))`, whose zeros are 0 without `use_zp`.
    "fp8" gives `(WQ, (table, row_scale))`, and has no zeros.
    """
    caller = "quantize_int4_preshuffle"
    require_tensor(caller, "w", w, FLOAT_DTYPES)
    _groups(caller, "w", w, group_size, core.MIXED_BLOCK_UNIT)
    if dtype not in ("fp8", "bf16"):
        raise ValueError(f"{caller}: dtype is {dtype!r}, but must be 'fp8' or 'bf16'")
    if dtype == "fp8":
        fp8_codes, second = quantize_fp8_row(w.detach())
        codes, scale = int4_row_quantize(fp8_codes, group_size)
    elif use_zp:
        codes, scale, zero = int4_row_quantize_zp(w, group_size)
        second = zero.bfloat16()
    else:
        codes, scale = int4_row_quantize(w, group_size)
        second = torch.zeros_like(scale, dtype=torch.bfloat16)
    scale = scale.to(_E4M3 if dtype == "fp8" else torch.bfloat16)
    packed, first = preshuffle_i4(pack_int4(codes), scale)
    return packed, (first, second)
