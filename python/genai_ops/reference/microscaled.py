"""The references of the MXFP4, MXFP8 and NVFP4 GEMM ops."""

from typing import Any

import torch
from torch import Tensor

from genai_ops import ops
from genai_ops.reference import _codes
from genai_ops.reference._layouts import group_slices
from genai_ops.reference._registry import reference_of
from genai_ops.reference.gemm import scaled_product


class _Operand:
    """XQ or WQ, with K last. It gives the values of one group after another."""

    def __init__(self, codes: Tensor, scale: Tensor, block: int, is_nv: bool) -> None:
        self.is_fp4 = codes.dtype != _codes.E4M3
        self.codes = _codes.e2m1_values(_codes.nibbles(codes)) if self.is_fp4 else codes.double()
        self.scale = scale.view(_codes.E4M3).double() if is_nv else _codes.e8m0_values(scale)
        self.block, self.start, self.is_plain = block, 0, False
        rows, columns = self.codes.shape[:-1], self.codes.shape[-1] // block
        self.looks_plain = not is_nv and scale.shape == (*rows, columns)
        self.has_no_padding = _codes.blocked_size(rows[-1], columns) == rows[-1] * columns

    def values(self, index: Any = ...) -> Tensor:
        codes = self.codes[index]
        rows, k = codes.shape
        if self.is_plain:
            return codes * _codes.along_k(self.scale[index], k)
        places = self.start + _codes.blocked_places(rows, k // self.block, codes.device)
        self.start += _codes.blocked_size(rows, k // self.block)
        return codes * _codes.along_k(self.scale.flatten()[places], k)


def _operands(a: Any, w_codes: Tensor, may_be_plain: bool = True) -> tuple[_Operand, _Operand]:
    is_nv = getattr(a, "global_scale", None) is not None
    block = 16 if is_nv else getattr(a, "mxfp4_block_size", 32)
    rows = a.XQ if a.XQ.dtype == _codes.E4M3 else a.XQ.view(torch.uint8)
    m, x_scale = rows.shape[:-1].numel(), a.x_scale
    if x_scale.shape[:-1] == rows.shape[:-1] and rows.dim() != 2:
        x_scale = x_scale.reshape(m, x_scale.shape[-1])
    x = _Operand(rows.reshape(m, rows.shape[-1]), x_scale, block, is_nv)
    w = _Operand(w_codes, a.w_scale, block, is_nv)

    def is_plain(operand: _Operand, if_either: bool) -> bool:
        return may_be_plain and operand.looks_plain and (if_either or not operand.has_no_padding)

    w.is_plain = is_plain(w, a.w_scale.dtype != torch.int8)
    is_grouped = w_codes.dim() == 3
    x.is_plain = is_plain(x, w.is_plain and x.is_fp4 if is_grouped else x_scale.dtype != torch.int8)
    return x, w


def _product(a: Any, x: Tensor, w: Tensor, group: int = 0) -> Tensor:
    y, factor = scaled_product(x, w), getattr(a, "global_scale", None)
    return (y if factor is None else y * factor.flatten()[group % factor.numel()]).bfloat16()


def _dense(a: Any) -> Tensor:
    x, w = _operands(a, a.WQ)
    y = _product(a, x.values(), w.values()).reshape(*a.XQ.shape[:-1], len(a.WQ))
    return y if a.output is None else a.output.copy_(y)


def _by_rows(
    a: Any, w_codes: Tensor, sizes: Tensor, y: Tensor | None, starts: Tensor | None = None
) -> Tensor:
    x, w = _operands(a, w_codes)
    if y is None:
        y = x.codes.new_zeros((len(x.codes), w_codes.shape[1]), dtype=torch.bfloat16)
    for g, rows in enumerate(group_slices(sizes)):
        if starts is not None:
            x.start = int(starts[g]) * _codes.round_up(x.codes.shape[1] // x.block, 4)
        y[rows] = _product(a, x.values(rows), w.values(g), g)
    return y


def _grouped_mm(a: Any) -> Tensor:
    sizes = a.offsets.diff(prepend=a.offsets.new_zeros(1))
    if a.WQ.dim() == 3:
        return _by_rows(a, a.WQ.mT, sizes, a.output)
    (x, w), y = _operands(a, a.WQ.mT, may_be_plain=False), a.output
    if y is None:
        y = x.codes.new_zeros((len(sizes), len(x.codes), len(w.codes)), dtype=torch.bfloat16)
    for g, cut in enumerate(group_slices(sizes)):
        y[g] = _product(a, x.values((..., cut)), w.values((..., cut)), g)
    return y


@reference_of(ops.f4f4bf16)
def f4f4bf16(a: Any) -> Tensor:
    return _dense(a)


@reference_of(ops.mx8mx4bf16)
def mx8mx4bf16(a: Any) -> Tensor:
    return _dense(a)


@reference_of(ops.f4f4bf16_grouped_stacked)
def f4f4bf16_grouped_stacked(a: Any) -> Tensor:
    return _by_rows(a, a.WQ, a.M_sizes, None, a.starting_row_after_padding)


@reference_of(ops.f4f4bf16_grouped_mm)
def f4f4bf16_grouped_mm(a: Any) -> Tensor:
    return _grouped_mm(a)


@reference_of(ops.mx8mx4bf16_grouped_mm)
def mx8mx4bf16_grouped_mm(a: Any) -> Tensor:
    return _grouped_mm(a)


@reference_of(ops.mx8mx8bf16_grouped_mm)
def mx8mx8bf16_grouped_mm(a: Any) -> Tensor:
    return _grouped_mm(a)
