"""The part of a weight that one rank holds, when a model is spread over several."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from genai_ops.runtime import core
from genai_ops.weights.recipes import FORMATS, QuantizedWeight, quantize_weight


@dataclass(frozen=True)
class Share:
    runs: tuple[tuple[range, ...], ...]
    """For each dimension, the indices that the rank holds."""
    groups: tuple[tuple[Any, ...], ...]
    """For each dimension, the process groups that it is cut among."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Share":
        """All of it, unless it is a DTensor."""
        runs = [(range(size),) for size in tensor.shape]
        groups: list[tuple[Any, ...]] = [() for _ in runs]
        for axis, placement in enumerate(getattr(tensor, "placements", ())):
            mesh = tensor.device_mesh  # type: ignore[attr-defined]
            if hasattr(placement, "dim") and (ranks := mesh.size(axis)) > 1:
                # A packed weight, such as gate_up_proj, has each of its parts cut alike.
                count, rank = getattr(placement, "split_factor", 1), mesh.get_local_rank(axis)
                parts = (_chunk(run, count, i) for run in runs[placement.dim] for i in range(count))
                runs[placement.dim] = tuple(_chunk(part, ranks, rank) for part in parts)  # type: ignore[assignment]
                groups[placement.dim] += (mesh.get_group(axis),)
        return cls(tuple(runs), tuple(groups))

    @classmethod
    def whole(cls, *shape: int) -> "Share":
        return cls.of(torch.empty(shape, device="meta"))

    @property
    def T(self) -> "Share":
        return Share(self.runs[::-1], self.groups[::-1])

    def gather(self, read: Callable[[tuple[slice, ...]], Tensor], *chosen: slice) -> Tensor:
        if len(chosen) == len(self.runs):
            return read(chosen)
        runs = self.runs[len(chosen)]
        parts = [self.gather(read, *chosen, slice(run.start, run.stop)) for run in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, len(chosen))

    def of_the_scales(self, name: str, block: tuple[int, int], shape: tuple[int, ...]) -> "Share":
        """For a weight of `shape`, with a scale for each `block`."""
        runs = []
        for side, size, own in zip(block, shape, self.runs, strict=True):
            ends = {end for run in own for end in (run.start, run.stop)} - {size}
            if side and any(end % side for end in ends):
                raise ValueError(
                    f"{name} would be cut at {max(ends)} of {size}, but it can be cut only "
                    f"between its blocks of {side}; use another number of ranks"
                )
            blocks = (range(run.start // side, -(-run.stop // side)) for run in own)
            runs.append(tuple(blocks) if side else (range(1),))
        return Share(tuple(runs), self.groups)

    def of_a_weight(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        """This part of a whole weight."""
        if self.runs == Share.whole(*weight.shape).runs:
            return weight
        if weight.order is not None and self.runs[1] != (range(weight.shape[1]),):
            raise ValueError(
                f"{name} would be cut along in_features, but its groups are not adjacent "
                "(desc_act); cut it along out_features, or leave it whole"
            )
        weight = cuttable_at(
            weight, *(end for run in self.runs[1] for end in (run.start, run.stop))
        )
        row, zero_point = weight.format, weight.zero_point
        of_scales = self.of_the_scales(name, row.block, weight.shape)
        of_codes = self.of_the_scales(name, (1, 8 // row.bits), weight.shape)
        return weight._replace(
            codes=of_codes.gather(weight.codes.__getitem__),
            scale=of_scales.gather(weight.scale.__getitem__).contiguous(),
            zero_point=None if zero_point is None else of_scales.gather(zero_point.__getitem__),
        )

    def quantize(self, recipe: str, part: Tensor) -> QuantizedWeight:
        """A scale that spans several ranks is the one that the whole weight would get."""
        if FORMATS[recipe].tensor_scale and any(self.groups):
            largest = _largest(part, [group for cut in self.groups for group in cut], by_row=False)
            return quantize_weight(recipe, part, largest=largest)
        sides = zip(FORMATS[recipe].block, self.groups, strict=True)
        if not (groups := [group for side, cut in sides if not side for group in cut]):
            return quantize_weight(recipe, part)
        weight = quantize_weight(recipe, beside_the_largest(part, groups, FORMATS[recipe].block[0]))
        return weight._replace(codes=weight.codes[:, : part.shape[1]])


def cuttable_at(weight: QuantizedWeight, *columns: int) -> QuantizedWeight:
    """An INT4 group that a cut crosses becomes smaller ones, each with its scale."""
    row = weight.format
    depth = math.gcd(row.block[1], *columns)
    can_split = row.is_mixed and row.is_integer and depth % core.MIXED_BLOCK_UNIT == 0
    return weight.in_blocks_of(depth) if can_split else weight


def _chunk(run: range, count: int, index: int) -> range:
    step = -(-len(run) // count)
    return run[index * step : (index + 1) * step]


def _largest(x: Tensor, groups: list[Any], by_row: bool) -> Tensor:
    largest = x.abs().amax(1 if by_row else (0, 1), keepdim=True).float()
    for group in groups:
        torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX, group)
    return largest


def beside_the_largest(x: Tensor, groups: list[Any], by_row: int = True) -> Tensor:
    """Adds columns with the largest magnitude on any rank: of each row, or of them all.

    Beside those, a part of a matrix gets the scales and codes that one process would give it.
    """
    largest = _largest(x, groups, bool(by_row))
    # So many keep the rows aligned.
    return torch.cat([x, largest.to(x.dtype).expand(len(x), core.BLOCK_DEPTH_UNIT)], 1)
