"""Quantized experts that a checkpoint holds as one tensor, as gpt-oss's does."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from genai_ops.checkpoints.weights import StoredWeight
from genai_ops.nn.expert_kinds import Kind
from genai_ops.ops.codes import scale_values
from genai_ops.ops.fakes import count_blocks
from genai_ops.weights.recipes import BLOCK, FORMATS, QuantizedWeight

BLOCKS, SCALES = "_blocks", "_scales"
"""gpt-oss's checkpoints put these after the name of a stack."""
_FP8_SCALES = ("_scale_inv", "_scale", "_weight_scale")


@dataclass
class StoredStack(StoredWeight):
    """`layer` is the stack's name. Making one checks the names and shapes, and reads nothing."""

    kind: Kind
    stack: str
    """Its name in the module."""
    whole: tuple[int, ...]
    """The shape of the model's float stack."""

    def __post_init__(self) -> None:
        self.input_scale = ""
        self._parts = len(self.kind.stacks[self.stack])
        n, k = self.kind.shape_of(self.stack, self.whole)
        self._find(self.whole[0], self._parts * n, k)

    def _find(self, count: int, rows: int, k: int) -> None:
        raise NotImplementedError

    def projection(self, expert: int, place: int) -> QuantizedWeight:
        raise NotImplementedError

    @property
    def names(self) -> list[str]:
        return [self.codes, self.scale]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole

    def _require(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
        if name not in self.tensors.entries:
            raise self.tensors.error(self.codes, f"is quantized, but {name} is missing")
        entry = self.tensors.entries[name]
        if entry.dtype not in dtypes or entry.shape != shape:
            raise self.tensors.error(
                name,
                f"is {entry.dtype} {list(entry.shape)}, but the model needs "
                f"{dtypes[0]} {list(shape)}",
            )


class Mxfp4Stack(StoredStack):
    """Its codes are [E, N, K / 32, 16], whichever way the model holds the floats."""

    def _find(self, count: int, rows: int, k: int) -> None:
        self.recipe, self.codes, self.scale = "mxfp4", self.layer + BLOCKS, self.layer + SCALES
        block = FORMATS[self.recipe].block[1]
        if k % block:
            raise self.tensors.error(self.codes, f"is for a K of {k}, no multiple of {block}")
        self._require(self.codes, ("U8",), (count, rows, k // block, block // 2))
        self._require(self.scale, ("U8", "F8_E8M0"), (count, rows, k // block))

    def projection(self, expert: int, place: int) -> QuantizedWeight:
        def read(name: str) -> torch.Tensor:
            rows = (
                self.tensors.read(name, (slice(expert, expert + 1),)).view(torch.uint8).flatten(2)
            )
            untransposed = rows.mT if self.kind.is_transposed else rows
            return self.kind.split(self.stack, untransposed)[place][0].contiguous()

        if scale_values(scale := read(self.scale)).isnan().any():
            raise self.tensors.error(self.scale, "holds nan, which is no scale")
        return QuantizedWeight(read(self.codes), scale, self.recipe)


class Fp8Stack(StoredStack):
    """Its codes lie as the model's floats do, and so do scales for blocks."""

    def _find(self, count: int, rows: int, k: int) -> None:
        entries, scheme = self.tensors.entries, self.scheme
        self.codes = self.layer
        self._require(self.codes, ("F8_E4M3",), self.whole)
        names = [self.layer + end for end in _FP8_SCALES]
        if not (scale := next((name for name in names if name in entries), "")):
            raise self.tensors.error(self.codes, f"is quantized, but {names[1]} is missing")
        if scheme.inputs == "fixed":
            raise self.tensors.error(
                self.codes, "takes static inputs, which only experts stored one by one may"
            )
        self.scale, shape = scale, entries[scale].shape
        blocks = count, *count_blocks(scheme.block, *self.whole[1:])
        by_row = (count, rows), (count, rows, 1), (count, 1, rows)
        if "block" in scheme.weights and shape == blocks:
            is_between_blocks = self.kind.is_concatenated and rows // 2 % BLOCK[0] == 0
            if self._parts > 1 and not is_between_blocks:
                raise self.tensors.error(scale, "has blocks that hold rows of both gate and up")
            self.recipe = "groupwise"
        elif shape in by_row or (
            math.prod(shape) in (1, count) and shape[:1] in ((), (1,), (count,))
        ):
            self.recipe = "rowwise"
        else:
            wanted = blocks if scheme.weights == ("block",) else by_row[1]
            raise self.tensors.error(scale, f"has shape {list(shape)}, but must be {list(wanted)}")

    @cached_property
    def _scales(self) -> torch.Tensor:
        return self._values(self.scale, may_be_zero=True)

    def projection(self, expert: int, place: int) -> QuantizedWeight:
        stored = self.tensors.read(self.codes, (slice(expert, expert + 1),))
        codes = self.kind.split(self.stack, stored)[place][0].contiguous()
        scale = self._scales
        if self.recipe == "groupwise":
            scale = self.kind.split(self.stack, scale)[place][expert]
        else:
            scale = scale.reshape(self.whole[0] if scale.numel() > 1 else 1, -1)
            scale = scale.expand(self.whole[0], self._parts * len(codes))
            scale = self.kind.split(self.stack, scale)[place][expert, :, None]
        cap = None if self.scheme.cap is None else scale.new_tensor([self.scheme.cap])
        return QuantizedWeight(codes, scale.contiguous(), self.recipe, self.scheme.block, None, cap)
