"""The batched and grouped references: a loop over the groups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from genai_ops.reference._layouts import group_slices
from genai_ops.reference.gemm import (
    bf16bf16bf16,
    f8f8bf16_groupwise,
    f8f8bf16_rowwise,
    scaled_product,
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


def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    w_scale = w_scale.reshape(len(WQ), 1, WQ.shape[1])
    y = scaled_product(XQ, WQ, x_scale, w_scale, bias).to(torch.bfloat16)
    return y if output is None else output.copy_(y)


def f8f8bf16_rowwise_grouped(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> list[Tensor]:
    return [f8f8bf16_rowwise(*group) for group in zip(XQ, WQ, x_scale, w_scale, strict=True)]


def f8f8bf16_rowwise_grouped_cat(
    XQ: Sequence[Tensor], WQ: Sequence[Tensor], x_scale: Sequence[Tensor], w_scale: Sequence[Tensor]
) -> Tensor:
    return _joined(f8f8bf16_rowwise_grouped(XQ, WQ, x_scale, w_scale))


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    y = _zeros(XQ, WQ)
    for g, rows in enumerate(group_slices(M_sizes)):
        y[rows] = f8f8bf16_rowwise(
            XQ[rows], WQ[g], x_scale.flatten()[rows], _part(w_scale, g, WQ.shape[1])
        )
    return y


def f8f8bf16_rowwise_grouped_dynamic(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    zero_start_index_M: Tensor,
    zeroing_output_tensor: bool = True,
) -> Tensor:
    return _without_padding(f8f8bf16_rowwise_batched(XQ, WQ, x_scale, w_scale), zero_start_index_M)


def f8f8bf16_rowwise_grouped_mm(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, offsets: Tensor | None, output: Tensor
) -> Tensor:
    if offsets is None:
        return f8f8bf16_rowwise_batched(XQ, WQ, x_scale, w_scale, output=output)
    for g, cut in enumerate(group_slices(offsets.diff(prepend=offsets.new_zeros(1)))):
        xs, ws = _part(x_scale, g, XQ.shape[-2]), _part(w_scale, g, WQ.shape[-2])
        if WQ.dim() == 3:
            output[cut] = f8f8bf16_rowwise(XQ[cut], WQ[g], x_scale.flatten()[cut], ws)
        elif XQ.dim() == 3:
            output[:, cut] = f8f8bf16_rowwise(XQ[g], WQ[cut], xs, w_scale.flatten()[cut])
        else:
            output[g] = f8f8bf16_rowwise(XQ[:, cut], WQ[:, cut], xs, ws)
    return output


def f8f8bf16_groupwise_grouped(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    y, along = _zeros(XQ, WQ), w_scale.shape[1]
    for g, rows in enumerate(group_slices(M_sizes)):
        scales = x_scale.flatten()[rows.start * along : rows.stop * along]
        y[rows] = f8f8bf16_groupwise(XQ[rows], WQ[g], scales, w_scale[g])
    return y


def bf16bf16bf16_grouped(X: Sequence[Tensor], W: Sequence[Tensor]) -> list[Tensor]:
    return [bf16bf16bf16(x, w) for x, w in zip(X, W, strict=True)]


def bf16bf16bf16_grouped_cat(X: Sequence[Tensor], W: Sequence[Tensor]) -> Tensor:
    return _joined(bf16bf16bf16_grouped(X, W))


def bf16bf16bf16_grouped_stacked(
    X: Tensor, W: Tensor, M_sizes: Tensor, out: Tensor | None = None, num_sms: int | None = None
) -> Tensor:
    y = _zeros(X, W) if out is None else out
    y = y.view(len(X), W.shape[1]) if y.dim() == 1 else y
    for g, rows in enumerate(group_slices(M_sizes)):
        y[rows] = bf16bf16bf16(X[rows], W[g])
    return y


def bf16bf16bf16_grouped_dynamic(X: Tensor, W: Tensor, zero_start_index_M: Tensor) -> Tensor:
    return _without_padding(bf16bf16bf16(X, W), zero_start_index_M)
