"""Where a model's tensor is in a checkpoint. Reading one takes only a rank's share."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from genai_ops.checkpoints.files import Tensors
from genai_ops.checkpoints.stacks import StoredStack
from genai_ops.checkpoints.weights import StoredWeight, read_share
from genai_ops.nn.expert_kinds import Kind
from genai_ops.ops.linear import per_element
from genai_ops.weights.recipes import QuantizedWeight
from genai_ops.weights.shares import Share

Value = Tensor | QuantizedWeight


class Source(Protocol):
    def read(self, share: Share) -> Value: ...


@dataclass
class StoredFloats:
    tensors: Tensors
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors.entries[self.name].shape

    def read(self, share: Share) -> Tensor:
        return read_share(self.tensors, self.name, share)


@dataclass
class _InAStack:
    source: Any
    kind: Kind
    expert: int
    place: int
    rows: int
    """Of the projection."""
    step: int
    """2 if its rows alternate with another's."""

    def read(self, share: Share) -> Value:
        if isinstance(self.source, StoredStack):
            weight = self.source.projection(self.expert, self.place)
            return share.of_a_weight(self.source.codes, weight)
        first = self.place * self.rows if self.step == 1 else 0
        rows = tuple(
            range(first + self.step * run.start, first + self.step * run.stop)
            for run in share.runs[0]
        )
        own = Share((rows, share.runs[1]), share.groups)
        own = own.T if self.kind.is_transposed else own
        expert = (range(self.expert, self.expert + 1),)
        part = self.source.read(Share((expert, *own.runs), ((), *own.groups)))[0]
        part = part.T if self.kind.is_transposed else part
        return part[self.place % self.step :: self.step].contiguous()


@dataclass
class Experts:
    """A stack of the model's, as an [N, K] for each of its projections and experts."""

    parts: list[list[Source]]

    @classmethod
    def of(cls, source: Source, kind: Kind, stack: str, shape: torch.Size) -> "Experts":
        if isinstance(source, cls):
            return source
        count, rows = len(kind.stacks[stack]), kind.shape_of(stack, shape)[0]
        step = 1 if kind.is_concatenated else count
        return cls(
            [
                [_InAStack(source, kind, each, place, rows, step) for each in range(shape[0])]
                for place in range(count)
            ]
        )

    def shares(self, kind: Kind, stack: Tensor) -> Iterator[tuple[list[Source], Share]]:
        """For each projection, the experts that the rank holds, and its share of each."""
        share, count = Share.of(stack), len(self.parts)
        own = Share(share.runs[1:], share.groups[1:])
        own, size = (
            own.T if kind.is_transposed else own,
            stack.shape[1 + kind.is_transposed] // count,
        )
        for place, part in enumerate(self.parts):
            first = place * size
            rows = (
                range(max(run.start - first, 0), min(run.stop - first, size))
                if kind.is_concatenated
                else range(run.start // count, run.stop // count)
                for run in own.runs[0]
            )
            experts = [part[index] for run in share.runs[0] for index in run]
            yield experts, Share((tuple(filter(None, rows)), own.runs[1]), own.groups)


@dataclass
class Rearranged:
    """Tensors that one of transformers' converters splits, joins or permutes."""

    model: Any
    converter: Any
    first: str
    """The name of its first result."""
    inputs: list[tuple[str, str, StoredFloats | StoredWeight]]
    """Each with its name in the checkpoint, and the converter's pattern that it matches."""

    def _convert(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for (name, pattern, _), tensor in zip(self.inputs, tensors, strict=True):
            converter.add_tensor(self.first, name, pattern, tensor)
        results = converter.convert(self.first, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    @cached_property
    def _results(self) -> dict[str, Value]:
        values = [source.read(Share.whole(*source.shape)) for _, _, source in self.inputs]
        weights = [each for each in values if isinstance(each, QuantizedWeight)]
        if any(each.format.is_mixed for each in weights):
            return self._of_mixed_weights(values)
        forms = {(each.recipe, each.block_size, each.codes.dtype) for each in weights}
        if len(weights) < len(values) or len(forms) > 1:
            return {**self._convert([as_floats(each, torch.float32) for each in values])}
        # The codes and each one's scale go the same way, so nothing is rounded again.
        codes = self._convert([each.codes for each in weights])
        scales = self._convert(
            [
                per_element(each.scale, each.format.block, *each.codes.shape).expand_as(each.codes)
                for each in weights
            ]
        )
        fixed = [each.input_scale for each in weights if each.input_scale is not None]
        like = weights[0]._replace(input_scale=max(fixed, key=float, default=None))
        return {name: _requantized(codes[name], scales[name], like) for name in codes}

    def _of_mixed_weights(self, values: list[Value]) -> dict[str, Value]:
        """A weight whose rows are only split or permuted keeps its codes. Any other is widened."""
        if len(values) == 1 and isinstance(weight := values[0], QuantizedWeight):
            n, k = weight.shape
            rows, columns = (
                self._convert([each.int().expand(n, k)])
                for each in (torch.arange(n)[:, None], torch.arange(k))
            )
            if all(
                each.shape[1:] == (k,)
                and (each == each[:, :1]).all()
                and (columns[name] == torch.arange(k)).all()
                for name, each in rows.items()
            ):
                return {name: _rows_of(weight, each[:, 0]) for name, each in rows.items()}
        warnings.warn(
            "the 4-bit or MX weights that transformers joins or transposes as it loads are "
            "widened; see genai_ops.skipped_layers",
            stacklevel=1,
        )
        return {**self._convert([as_floats(each, torch.float32) for each in values])}

    def result(self, name: str) -> Source:
        return InMemory(name, lambda: self._results[name])


def _rows_of(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    zero_point = None if weight.zero_point is None else weight.zero_point[rows]
    return weight._replace(
        codes=weight.codes[rows], scale=weight.scale[rows], zero_point=zero_point
    )


def _requantized(codes: Tensor, scales: Tensor, like: QuantizedWeight) -> Value:
    """Floats, if the scales no longer lie in blocks."""
    for recipe in (like.recipe, "rowwise") if codes.dim() == 2 else ():
        (rows, depth), (n, k) = like._replace(recipe=recipe).format.block, codes.shape
        scale = scales[:: rows or n, :: depth or k].contiguous()
        if (per_element(scale, (rows, depth), n, k) == scales).all():
            return like._replace(codes=codes, scale=scale, recipe=recipe)
    return codes.float() * scales


@dataclass
class InMemory:
    name: str
    get: Callable[[], Value]

    def read(self, share: Share) -> Value:
        if isinstance(value := self.get(), Tensor):
            return share.gather(value.__getitem__)
        return share.of_a_weight(self.name, value)


def as_floats(value: Value, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else value.dequantize(dtype)
