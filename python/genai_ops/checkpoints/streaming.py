"""Builds each quantized layer as transformers reaches its weight, and swaps them in at the end.

Until then the float modules stay in the model, since transformers' code for devices, ranks and
initialization is written for those. Their weights take no memory.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.checkpoints.mixed_weights import StoredMixedWeight
from genai_ops.checkpoints.sources import Experts, Source, Value, as_floats
from genai_ops.checkpoints.stacks import StoredStack
from genai_ops.nn.convert import Tally, standing_in, swap_in
from genai_ops.nn.expert_kinds import Kind, kind_of
from genai_ops.nn.expert_weights import ExpertWeights, recipe_for_experts
from genai_ops.nn.experts import experts_type
from genai_ops.nn.floats import is_conv1d, is_linear
from genai_ops.nn.linear import linear_type
from genai_ops.runtime.files import BadFileError
from genai_ops.weights.checks import check_weight
from genai_ops.weights.recipes import FORMATS, QuantizedWeight, quantize_weight
from genai_ops.weights.shares import Share


def weight_names(path: str, module: nn.Module) -> list[str]:
    parts = ["weight"] if is_linear(module) else (kind_of(module) or Kind()).stacks
    return [f"{path}.{part}" for part in parts]


def _on(device: Any, weight: QuantizedWeight) -> QuantizedWeight:
    parts: Any = (each.to(device) if isinstance(each, Tensor) else each for each in weight)
    return QuantizedWeight(*parts)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


class _Forward:
    """Set on a float module before transformers wraps its `forward`, and later pointed at ours."""

    def __init__(self, module: nn.Module) -> None:
        self.target = partial(type(module).forward, module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)


class Stream:
    def __init__(
        self, caller: str, model: Any, recipes: dict[str, str], will_refit: bool = False
    ) -> None:
        """`recipes` names each layer to quantize, with "" for one whose weight comes quantized."""
        self.will_refit = will_refit
        self.held: dict[str, Source] = {}
        """For `refit`, the float weights that transformers has read, since we cannot."""
        self.caller, self.model, self.recipes = caller, model, recipes
        self._parts: dict[str, Any] = {}
        """By the name of the float weight: its layer, or its projections."""
        self._shares: dict[str, Share] = {}
        self._forwards = {path: _Forward(model.get_submodule(path)) for path in recipes}
        for path, forward in self._forwards.items():
            vars(model.get_submodule(path))["forward"] = forward

    def load(self, name: str, source: Source, device: Any) -> Tensor | None:
        """Gives floats for transformers to hold, or None once the weight is held quantized."""
        path, _, part = name.rpartition(".")
        module = self.model.get_submodule(path)
        like = getattr(module, part)
        share, is_ours = Share.of(like), path in self.recipes and not part.endswith("bias")
        if self.will_refit and any(share.groups):
            raise ValueError(
                f"{self.caller}: a 4-bit or MX model cannot be calibrated over several ranks; "
                "calibrate and save it in one process, and load that"
            )
        if is_ours and (kind := kind_of(module)):
            self._parts[name] = list(self._projections(name, kind, source, like, device))
        elif isinstance(source, Experts | StoredStack) and (kind := kind_of(module)):
            return self._stacked(kind, Experts.of(source, kind, part, like.shape), like).to(device)
        else:
            value = source.read(share)
            if not is_ours or (isinstance(value, Tensor) and not self.recipes[path]):
                floats = self._floats(value, like).to(device)
                is_transposed = isinstance(source, StoredMixedWeight) and source.is_transposed
                return floats.T.contiguous() if is_transposed else floats
            if is_conv1d(module):
                value, share = value.T.contiguous() if isinstance(value, Tensor) else value, share.T
            if (row := FORMATS.get(self.recipes[path])) and row.is_mixed:
                whole = like.shape[::-1] if is_conv1d(module) else like.shape
                share.of_the_scales(name, row.block, whole)  # It refuses a cut within a block.
            weight = self._quantized(name, value, self.recipes[path], share, like, device)
            self._parts[name] = linear_type(weight.recipe)._holding(weight, None)
        self._shares[name] = share
        empty = torch.zeros((), dtype=like.dtype, device=device).expand(like.shape)
        module._parameters[part] = nn.Parameter(empty, requires_grad=False)
        module._parameters[part]._is_hf_initialized = True
        return None

    def refit(self, name: str, source: Source, moments: Tensor) -> None:
        """After `finish`, quantizes a layer's float weight again, to suit its inputs."""
        layer, share = self._parts[name], self._shares[name]
        value = as_floats(
            source.read(share.T if layer.was_transposed else share), layer.float_dtype
        )
        value = (value.T if layer.was_transposed else value).to(moments.device).contiguous()
        layer._hold_all(quantize_weight(layer.recipe, value, moments))

    def _floats(self, value: Value, like: Tensor) -> Tensor:
        if isinstance(value, QuantizedWeight):
            warnings.warn(
                f"{self.caller}: the quantized weights of layers that stay float are "
                "widened; see genai_ops.skipped_layers",
                stacklevel=1,
            )
        return as_floats(value, like.dtype)

    def _stacked(self, kind: Kind, source: Experts, like: Tensor) -> Tensor:
        parts = [
            torch.stack([self._floats(each.read(share), like) for each in experts])
            for experts, share in source.shares(kind, like)
        ]
        return kind.joined(parts).contiguous()

    def _quantized(
        self, name: str, value: Value, recipe: str, share: Share, like: Tensor, device: Any
    ) -> QuantizedWeight:
        if isinstance(value, QuantizedWeight):
            return _on(device, value)
        check_weight(self.caller, name, value := value.to(device, like.dtype))
        return share.quantize(recipe, value)

    def _projections(
        self, name: str, kind: Kind, source: Source, like: Tensor, device: Any
    ) -> Iterator[ExpertWeights]:
        path, _, stack = name.rpartition(".")
        recipe = self.recipes[path] and recipe_for_experts(self.recipes[path])
        for experts, share in Experts.of(source, kind, stack, like.shape).shares(kind, like):
            if recipe and FORMATS[recipe].is_mixed:  # This refuses a cut within a block.
                share.of_the_scales(name, FORMATS[recipe].block, kind.shape_of(stack, like.shape))
            weights = (
                self._quantized(name, each.read(share), recipe, share, like, device)
                for each in experts
            )
            first = next(weights)
            try:
                yield experts_type(first.recipe)._weights_type(
                    len(experts), chain([first], weights)
                )
            except BadFileError:
                raise
            except ValueError as error:
                raise BadFileError(f"{name}: {error}") from None

    def finish(self, names_of: Callable[[nn.Module], list[str]]) -> Tally:
        tally = Tally()
        for path, recipe in self.recipes.items():
            floats = self.model.get_submodule(path)
            names = weight_names(path, floats)
            for name in names:
                if recipe and name not in self._parts:  # Transformers has read it, or tied it.
                    weight = self.model.get_parameter(name)
                    self.load(name, source := _Held(weight), weight.device)
                    self.held |= {name: source} if self.will_refit else {}
            if (wrapped := vars(floats).pop("forward")) is self._forwards[path]:
                wrapped = None
            if names[0] not in self._parts:
                vars(floats).update({"forward": wrapped} if wrapped else {})
                continue
            layer: Any
            if is_linear(floats):
                layer = standing_in(self._parts[names[0]], floats, _local(floats.bias))
            else:
                projections = [each for name in names for each in self._parts[name]]
                kind = experts_type(*(each.recipe for each in projections))
                layer = kind._in_place_of(floats, projections).eval()
            if any(self._shares[names[0]].groups) or hasattr(floats, "_is_hooked"):
                from genai_ops.nn.parallel import as_a_share

                as_a_share(layer, floats, self._shares[names[0]])
            tally.add(floats, layer)
            for name in names_of(floats):
                swap_in(self.model, name, layer)
            floats._parameters = {"bias": None}
            if wrapped and (hasattr(floats, "_is_hooked") or hasattr(floats, "_hf_hook")):
                self._forwards[path].target = partial(type(layer).forward, layer)
                vars(floats)["_hf_quantized_needs_local_tp"] = True
                vars(layer)["forward"] = wrapped
        return tally


class _Held:
    """A parameter that is in the model already, as this rank's share."""

    def __init__(self, weight: Tensor) -> None:
        self._local, self._share = _local(weight.detach()), Share.of(weight)

    def read(self, share: Share) -> Tensor:
        def within(dim: int, part: slice) -> slice:
            start = sum(
                min(max(part.start - run.start, 0), len(run)) for run in self._share.runs[dim]
            )
            return slice(start, start + part.stop - part.start)

        return share.gather(lambda parts: self._local[tuple(map(within, range(len(parts)), parts))])
