"""Chooses the scales and codes of a 4-bit or MX weight.

`moments` are the second moments of the layer's inputs: the blocks on the diagonal of XᵀX.
"""

import torch
from torch import Tensor

from genai_ops.ops.codes import E2M1_MAGNITUDES, joined_nibbles, scale_values
from genai_ops.ops.mixed_linear import E4M3_SCALES, EVEN, RCEIL, _microscale, _quantize_int4
from genai_ops.weights.formats import Format

_AT_ONCE = 1 << 23
_DAMPING = 0.1  # Without it, the codes would fit the calibration's noise.
_LAZY_COLUMNS = 16
_LARGEST_NVFP4 = 448 * 6


def rounded(
    row: Format, weight: Tensor, moments: Tensor | None, largest: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the scales, and any global scale. `largest` is the whole weight's magnitude."""
    (n, k), block = weight.shape, row.block[1]
    global_scale = _global_scale(weight, largest) if row.tensor_scale else None
    if weight.is_meta or not weight.numel():
        codes = weight.new_empty((n, k * row.bits // 8), dtype=row.element)
        return codes, weight.new_empty((n, k // block), dtype=row.scale), global_scale
    if row.is_integer:
        importance = None if moments is None else _importance(moments, block)
        codes, scale = _quantize_int4(weight, block, importance)
    else:
        rounding = E4M3_SCALES if row.tensor_scale else EVEN if row.bits == 4 else RCEIL
        options = row.bits == 4, block, rounding, False, global_scale, None, None
        codes, scale = _microscale(weight, *options, "QuantizedLinear", "weight")
        codes, scale = codes.view(row.element), scale.view(row.scale)
    if moments is not None:
        steps = scale_values(scale) / (1 if global_scale is None else global_scale)
        order, spread = _error_feedback(moments)
        for each in zip(
            *(t.split(max(_AT_ONCE // k, 1)) for t in (weight, steps, codes)), strict=True
        ):
            each[2].copy_(_encoded(row, _with_feedback(row, each[0], each[1], order, spread)))
    return codes, scale, global_scale


def _global_scale(weight: Tensor, largest: Tensor | None) -> Tensor:
    if largest is None:
        ends = weight.aminmax() if weight.numel() else [weight.new_zeros(())]
        largest = torch.stack(list(ends)).abs().max()
    ratio = _LARGEST_NVFP4 / largest.float().reshape(1)
    return ratio.where(largest > 0, 1).clamp(max=2.0**100)


def _importance(moments: Tensor, block: int) -> Tensor:
    """Each input's energy, against the largest in its block."""
    energy = moments.diagonal(0, 1, 2).reshape(-1, block)
    return (energy / energy.amax(-1, keepdim=True)).nan_to_num(1).clamp(min=1e-6).flatten().float()


def _nearest(row: Format, values: Tensor) -> Tensor:
    """The nearest value that a code stands for. It may overwrite `values`."""
    if row.is_integer:
        return values.round_().clamp_(-8, 7)
    values.clamp_(-row.largest_code, row.largest_code)
    if row.bits == 8:
        return values.to(row.element).float()
    spacing = values.abs().floor_().clamp_(1, 4).log2_().floor_().sub_(1).exp2_()
    return values.div_(spacing).round_().mul_(spacing)


def _encoded(row: Format, values: Tensor) -> Tensor:
    if row.bits == 8:
        return values.to(row.element)
    if row.is_integer:
        return joined_nibbles(values.to(torch.int8))
    magnitudes = torch.bucketize(values.abs().contiguous(), values.new_tensor(E2M1_MAGNITUDES))
    return joined_nibbles((magnitudes + 8 * (values < 0)).to(torch.uint8))


def _error_feedback(moments: Tensor) -> tuple[Tensor, Tensor]:
    """GPTQ's order of K, the most active input first; and how each one's error moves the rest."""
    count, side, _ = moments.shape
    energy = moments.diagonal(0, 1, 2)
    order = energy.argsort(stable=True, dim=1, descending=True)
    damped = moments.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    floor = energy.median().maximum(energy.max() * 1e-8).clamp(min=1e-30)
    damped /= floor
    damped.diagonal(0, 1, 2).mul_(1 + _DAMPING).add_(_DAMPING)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped))
    spread = torch.linalg.cholesky(inverse, upper=True)
    starts = torch.arange(count, device=order.device)[:, None] * side
    return order + starts, spread / spread.diagonal(0, 1, 2)[..., None]


def _with_feedback(
    row: Format, weight: Tensor, steps: Tensor, order: Tensor, spread: Tensor
) -> Tensor:
    """Rounds one input's weights at a time, and lets the later ones make up for their errors."""
    rest, scales = weight.T[order].float(), steps.T.contiguous()[order // row.block[1]]
    inverses = scales.reciprocal().nan_to_num_(0, 0, 0)
    side = order.shape[1]
    for first in range(0, side, _LAZY_COLUMNS):
        end = min(first + _LAZY_COLUMNS, side)
        errors = torch.empty_like(rest[:, first:end])
        for i in range(first, end):
            codes = _nearest(row, rest[:, i] * inverses[:, i])
            error = torch.addcmul(
                rest[:, i], codes, scales[:, i], value=-1, out=errors[:, i - first]
            )
            rest[:, i] = codes
            rest[:, i + 1 : end].addcmul_(spread[:, i, i + 1 : end, None], error[:, None], value=-1)
        rest[:, end:].baddbmm_(spread[:, first:end, end:].mT, errors, alpha=-1)
    return rest.flatten(0, 1)[order.flatten().argsort()].T
