"""The batched and grouped references: a loop over the groups."""

from typing import Any

import torch
from torch import Tensor

from genai_ops import ops
from genai_ops.reference._layouts import group_slices
from genai_ops.reference._registry import reference_of
from genai_ops.reference.gemm import (
    bf16bf16bf16,
    f8f8bf16_groupwise,
    f8f8bf16_rowwise,
    scaled_product,
    unshuffled,
)


def _zeros(x: Tensor, w: Tensor) -> Tensor:
    return x.new_zeros((len(x), w.shape[1]), dtype=x.dtype if x.itemsize == 2 else torch.bfloat16)


def _part(scale: Tensor, group: int, rows: int) -> Tensor:
    return scale.flatten()[group * rows : (group + 1) * rows]


def _joined(results: list[Tensor]) -> Tensor:
    return torch.cat([y.reshape(y.shape[:-1].numel(), y.shape[-1]) for y in results])


def _without_padding(y: Tensor, valid_rows: Tensor) -> Tensor:
    is_padding = torch.arange(y.shape[1], device=y.device) >= valid_rows.reshape(len(y), 1)
    return y.masked_fill(is_padding[..., None], 0)


@reference_of(ops.f8f8bf16_rowwise_batched)
def f8f8bf16_rowwise_batched(a: Any) -> Tensor:
    w_scale = a.w_scale.reshape(len(a.WQ), 1, a.WQ.shape[1])
    y = scaled_product(a.XQ, a.WQ, a.x_scale, w_scale, a.bias).to(torch.bfloat16)
    return y if a.output is None else a.output.copy_(y)


@reference_of(ops.f8f8bf16_rowwise_grouped)
def f8f8bf16_rowwise_grouped(a: Any) -> list[Tensor]:
    return [f8f8bf16_rowwise(*group) for group in zip(*vars(a).values(), strict=True)]


@reference_of(ops.f8f8bf16_rowwise_grouped_cat)
def f8f8bf16_rowwise_grouped_cat(a: Any) -> Tensor:
    return _joined(f8f8bf16_rowwise_grouped(a.XQ, a.WQ, a.x_scale, a.w_scale))


@reference_of(ops.f8f8bf16_rowwise_grouped_stacked)
def f8f8bf16_rowwise_grouped_stacked(a: Any) -> Tensor:
    y = _zeros(a.XQ, a.WQ)
    for g, rows in enumerate(group_slices(a.M_sizes)):
        y[rows] = f8f8bf16_rowwise(
            a.XQ[rows], a.WQ[g], a.x_scale.flatten()[rows], _part(a.w_scale, g, a.WQ.shape[1])
        )
    return y


@reference_of(ops.f8f8bf16_rowwise_grouped_dynamic)
def f8f8bf16_rowwise_grouped_dynamic(a: Any) -> Tensor:
    y = f8f8bf16_rowwise_batched(a.XQ, a.WQ, a.x_scale, a.w_scale)
    return _without_padding(y, a.zero_start_index_M)


@reference_of(ops.f8f8bf16_rowwise_grouped_mm)
def f8f8bf16_rowwise_grouped_mm(a: Any) -> Tensor:
    if a.offsets is None:
        return f8f8bf16_rowwise_batched(a.XQ, a.WQ, a.x_scale, a.w_scale, output=a.output)
    for g, cut in enumerate(group_slices(a.offsets.diff(prepend=a.offsets.new_zeros(1)))):
        xs, ws = _part(a.x_scale, g, a.XQ.shape[-2]), _part(a.w_scale, g, a.WQ.shape[-2])
        if a.WQ.dim() == 3:
            a.output[cut] = f8f8bf16_rowwise(a.XQ[cut], a.WQ[g], a.x_scale.flatten()[cut], ws)
        elif a.XQ.dim() == 3:
            a.output[:, cut] = f8f8bf16_rowwise(a.XQ[g], a.WQ[cut], xs, a.w_scale.flatten()[cut])
        else:
            a.output[g] = f8f8bf16_rowwise(a.XQ[:, cut], a.WQ[:, cut], xs, ws)
    return a.output


@reference_of(ops.f8f8bf16_groupwise_grouped)
def f8f8bf16_groupwise_grouped(a: Any) -> Tensor:
    y, along = _zeros(a.XQ, a.WQ), a.w_scale.shape[1]
    for g, rows in enumerate(group_slices(a.M_sizes)):
        scales = a.x_scale.flatten()[rows.start * along : rows.stop * along]
        y[rows] = f8f8bf16_groupwise(a.XQ[rows], a.WQ[g], scales, a.w_scale[g])
    return y


@reference_of(ops.f8f8bf16_groupwise_grouped_preshuffle)
def f8f8bf16_groupwise_grouped_preshuffle(a: Any) -> Tensor:
    return f8f8bf16_groupwise_grouped(a.XQ, unshuffled(a.WQ), a.x_scale, a.w_scale, a.M_sizes)


@reference_of(ops.bf16bf16bf16_grouped)
def bf16bf16bf16_grouped(a: Any) -> list[Tensor]:
    return [bf16bf16bf16(x, w) for x, w in zip(a.X, a.W, strict=True)]


@reference_of(ops.bf16bf16bf16_grouped_cat)
def bf16bf16bf16_grouped_cat(a: Any) -> Tensor:
    return _joined(bf16bf16bf16_grouped(a.X, a.W))


@reference_of(ops.bf16bf16bf16_grouped_stacked)
def bf16bf16bf16_grouped_stacked(a: Any) -> Tensor:
    y = _zeros(a.X, a.W) if a.out is None else a.out
    y = y.view(len(a.X), a.W.shape[1]) if y.dim() == 1 else y
    for g, rows in enumerate(group_slices(a.M_sizes)):
        y[rows] = bf16bf16bf16(a.X[rows], a.W[g])
    return y


@reference_of(ops.bf16bf16bf16_grouped_dynamic)
def bf16bf16bf16_grouped_dynamic(a: Any) -> Tensor:
    return _without_padding(bf16bf16bf16(a.X, a.W), a.zero_start_index_M)


@reference_of(ops.bf16bf16bf16_grouped_grad)
def bf16bf16bf16_grouped_grad(a: Any) -> Tensor:
    return bf16bf16bf16_grouped_stacked(a.X, a.W, a.M_sizes, a.out)


@reference_of(ops.bf16bf16bf16_grouped_wgrad)
def bf16bf16bf16_grouped_wgrad(a: Any) -> Tensor:
    y = a.X.new_zeros(len(a.M_sizes), a.X.shape[1], a.W.shape[1], dtype=torch.float32)
    for g, rows in enumerate(group_slices(a.M_sizes)):
        y[g] = scaled_product(a.X[rows].T, a.W[rows].T)
    if a.output is None:
        return y.to(a.X.dtype)
    return a.output.add_(y) if a.output_accum else a.output.copy_(y)
