"""Turns a float checkpoint into a quantized one, a tensor at a time, and copies all the rest."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from genai_ops.checkpoints import hub, schemes, skeleton
from genai_ops.checkpoints.description import Description
from genai_ops.checkpoints.files import CONFIG, Tensors, read_json
from genai_ops.checkpoints.folders import drafted, model_files
from genai_ops.checkpoints.names import Names
from genai_ops.checkpoints.plan import UNUSED_KEY, Plan
from genai_ops.checkpoints.shards import DEFAULT_SHARD_BYTES, Spec, write_shards
from genai_ops.checkpoints.sources import Experts, Source, as_floats
from genai_ops.checkpoints.streaming import weight_names
from genai_ops.nn.expert_kinds import PROJECTIONS, Kind, kind_of
from genai_ops.nn.expert_weights import recipe_for_experts
from genai_ops.nn.floats import is_conv1d, is_linear
from genai_ops.nn.selection import Selection
from genai_ops.runtime.atomic import DRAFT_PREFIX
from genai_ops.runtime.files import BadFileError, refuse_to_overwrite
from genai_ops.weights.checks import check_weight
from genai_ops.weights.recipes import FORMATS, QuantizedWeight, quantize_weight
from genai_ops.weights.shares import Share

# The same weights in other formats. Beside the new config, a loader could take them for codes.
_FLOAT_COPIES = (
    "pytorch_model.bin*",
    "pytorch_model-*-of-*.bin",
    "tf_model*.h5*",
    "flax_model*.msgpack*",
    "rust_model.ot",
    "consolidated*.safetensors*",
    "consolidated*.pth",
)
# The same again for other runtimes. These are too large to download only to copy them.
_EXPORTS = ("*.onnx", "*.onnx_data", "*.gguf", "openvino/*", "coreml/*", "original/*.pth")
_NOT_THE_MODELS = (".git", ".cache", f"{DRAFT_PREFIX}*")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@dataclass
class Report:
    weight_bytes: int = 0
    layers: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    """Each layer that stays float, and why."""
    left_out: list[str] = field(default_factory=list)
    """Files that hold the float weights in another format."""


def quantize_checkpoint(
    path_or_name: str,
    out: Path,
    recipe: str,
    skip: Iterable[str],
    progress: Callable[[int, int], None],
    calibrate: Callable[[Path], dict[str, Tensor]] | None = None,
) -> Report:
    """`out` must be new or empty.

    For a model's folder, `calibrate` gives its layers' input scales, or with a 4-bit or MX recipe
    their inputs' moments.
    """
    report, out = Report(), Path(os.path.expanduser(out))

    def wants(name: str) -> bool:
        if is_copy := _matches(name, (*_FLOAT_COPIES, *_EXPORTS)):
            report.left_out.append(name)
        return not is_copy

    refuse_to_overwrite("OUT", out, [Path(os.path.expanduser(path_or_name))])
    with drafted(out, must_be_empty=True) as draft, torch.no_grad():
        folder = hub.folder_of(path_or_name, wants)
        schemes.require_float(folder)
        calibrated = calibrate(folder) if calibrate else {}
        with Tensors(folder) as tensors:
            conversion = _Conversion(folder, tensors, recipe, skip, calibrated)
            write_shards(draft, conversion.specs, conversion.run(progress), DEFAULT_SHARD_BYTES)
        (draft / CONFIG).write_text(json.dumps(conversion.config(), indent=2) + "\n")
        for path in draft.iterdir():
            _keep_private(path, folder / CONFIG if path.name == CONFIG else tensors.shards[0])
        replaced = {*(folder / name for name in model_files(folder)), *tensors.shards}
        for path in _files_in(folder, [out]):
            name = path.relative_to(folder).as_posix()
            if _matches(name, _FLOAT_COPIES) and "/" not in name and path not in replaced:
                report.left_out.append(name)
            elif path not in replaced:
                _copy(path, draft / name)
    report.weight_bytes = sum(spec.nbytes for spec in conversion.specs.values())
    report.layers, report.skipped = len(conversion.paths), conversion.skipped
    conversion.description.warn("quantize", conversion.model)
    return report


def _files_in(folder: Path, not_entered: list[Path]) -> Iterator[Path]:
    """Each folder comes before what it holds. Links are followed, except in a circle."""
    for path in sorted(folder.iterdir()):
        if _matches(path.name, _NOT_THE_MODELS):
            continue
        if not path.is_dir():
            yield path
        elif not any(map(path.samefile, (*not_entered, folder))):
            yield path
            yield from _files_in(path, [*not_entered, folder])


def _keep_private(path: Path, source: Path) -> None:
    """Others may do no more with `path` than with `source`."""
    path.chmod(path.stat().st_mode & (source.stat().st_mode | 0o7700))


def _copy(source: Path, to: Path) -> None:
    if source.is_dir():
        to.mkdir()
        _keep_private(to, source)
    elif source.is_file():
        shutil.copy(source, to)
    elif source.is_symlink():
        to.symlink_to(os.readlink(source))
    else:
        warnings.warn(f"{source} is no plain file, and is left out", stacklevel=1)


@dataclass
class _Layer:
    name: str
    """In the model."""
    shape: tuple[int, ...]
    recipe: str
    weight: str
    """The model's tensor that holds it."""
    place: tuple[int, int] | None = None
    """Its projection and its expert, if that tensor is a stack."""
    is_transposed: bool = False
    kind: Kind = field(default_factory=Kind)


class _Conversion:
    """Plans on a model with no weights, so that `specs` is known before any tensor is read."""

    def __init__(
        self,
        folder: Path,
        tensors: Tensors,
        recipe: str,
        skip: Iterable[str],
        calibrated: dict[str, Tensor],
    ) -> None:
        self.folder, self.tensors = folder, tensors
        self.moments = calibrated if FORMATS[recipe].is_mixed else {}
        self.input_scales = {} if FORMATS[recipe].is_mixed else calibrated
        model = self.model = skeleton.build(folder, None, torch.device("cpu"))
        self.names = Names(model)
        plan = self.plan = Plan(model, tensors, self.names, None)
        plan.require_shapes()
        plan.require_all(folder)
        self._sources = lru_cache(1)(lambda first: plan.steps[first].sources(model))
        self.description, selection = Description(self.names), Selection(model)
        reasons = selection.choose("quantize", recipe, skip)
        self.paths = [selection.names[layer][0] for layer, why in reasons.items() if not why]
        self.skipped = {selection.names[layer][0]: why for layer, why in reasons.items() if why}
        if not self.paths:
            raise BadFileError(f"{folder}: it has no linear layer to quantize")
        self.layers = [layer for path in self.paths for layer in self._layers_of(path, recipe)]
        converted = {layer.weight for layer in self.layers}
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        self.unties = bool(tied & converted)
        steps = [step for step in plan.steps.values() if converted.intersection(step.names)]
        used = {stored for step in steps for stored in step.inputs}
        self.copies = [name for name in tensors.entries if name not in used]
        # What shared a stored tensor with a quantized layer now needs one of its own.
        others = [name for step in steps for name in step.names] + [*plan.ties] * self.unties
        self.rewritten = [name for name in others if name not in converted]
        self.specs = dict(self._specs())
        self._list_the_float_layers()

    def _layers_of(self, path: str, recipe: str) -> Iterator[_Layer]:
        module = self.model.get_submodule(path)
        weights = weight_names(path, module)
        if isinstance(module, nn.Linear):
            yield _Layer(path, module.weight.shape, recipe, weights[0])
        elif is_conv1d(module) and FORMATS[recipe].is_mixed:
            self.description.add_transposed(path)
            yield _Layer(path, module.weight.shape[::-1], recipe, weights[0], is_transposed=True)
        elif not (kind := kind_of(module)) or (
            FORMATS[recipe].is_fp8 and not self.names.spelling_of(path, kind)
        ):
            self.description.add_as_floats(weights[0], recipe, self.input_scales.get(path))
        else:
            yield from self._experts_of(path, module, kind, recipe_for_experts(recipe))

    def _experts_of(
        self, path: str, module: nn.Module, kind: Kind, recipe: str
    ) -> Iterator[_Layer]:
        self.description.add_experts(path, kind, recipe)
        spelling = self.names.spelling_of(path, kind) or PROJECTIONS
        for stack, projections in kind.stacks.items():
            whole = getattr(module, stack).shape
            shape, weight = kind.shape_of(stack, whole), f"{path}.{stack}"
            for place, projection in enumerate(projections):
                stored = spelling[PROJECTIONS.index(projection)]
                for index in range(whole[0]):
                    yield _Layer(
                        f"{path}.{index}.{stored}", shape, recipe, weight, (place, index), kind=kind
                    )

    def _specs(self) -> Iterator[tuple[str, Spec]]:
        for name in self.copies:
            entry = self.tensors.entries[name]
            yield name, Spec(entry.dtype, entry.shape, entry.nbytes)
        for name in self.rewritten:
            yield self._stored_as(name), Spec.of(self.model.dtype, self.plan.wanted[name].shape)
        copies = set(self.copies)
        for layer in self.layers:
            shapes = quantize_weight(layer.recipe, torch.empty(layer.shape, device="meta"))
            for name, tensor in self._tensors_of(layer, shapes):
                if name in copies:
                    raise self.tensors.error(name, "has the name that a new scale needs")
                yield name, Spec.of(tensor.dtype, tensor.shape)

    def _stored_as(self, name: str) -> str:
        step = self.plan.step_of.get(name)
        return min(step.inputs) if step and step.is_direct else self.names.in_a_checkpoint(name)

    def _list_the_float_layers(self) -> None:
        for name in self.copies:
            if name.endswith(".weight") and len(self.tensors.entries[name].shape) == 2:
                own = self.names.in_the_model(name).removesuffix(".weight")
                if not isinstance(self.plan.modules.get(own), nn.Embedding):
                    self.description.add_float(own)
                    self.description.ignored.append(name.removesuffix(".weight"))
        for path in self.skipped:
            if is_linear(self.plan.modules[path]):
                self.description.add_float(path)

    def _tensors_of(self, layer: _Layer, weight: QuantizedWeight) -> Iterator[tuple[str, Tensor]]:
        stored = self.description.stored_as(layer.name, self._stored_as(f"{layer.name}.weight"))
        weight = weight._replace(input_scale=self.input_scales.get(layer.name))
        for name, tensor in self.description.add_quantized(layer.name, weight):
            yield stored + name.removeprefix(layer.name), tensor

    def _source(self, name: str) -> Source:
        name = self.plan.ties.get(name, name)
        return self._sources(self.plan.step_of[name].names[0])[name]

    def _read(self, source: Source, shape: tuple[int, ...]) -> Tensor:
        return as_floats(source.read(Share.whole(*shape)), self.model.dtype)  # As a model holds it.

    def _quantized(self, layer: _Layer) -> QuantizedWeight:
        source = self._source(layer.weight)
        if layer.place:
            whole = self.plan.wanted[layer.weight].shape
            stack = Experts.of(source, layer.kind, layer.weight.rpartition(".")[2], whole)
            source = stack.parts[layer.place[0]][layer.place[1]]
        if layer.is_transposed:
            weight = self._read(source, layer.shape[::-1]).T.contiguous()
        else:
            weight = self._read(source, layer.shape)
        check_weight(str(self.folder), self._stored_as(f"{layer.name}.weight"), weight)
        return quantize_weight(layer.recipe, weight, self.moments.pop(layer.name, None))

    def run(self, progress: Callable[[int, int], None]) -> Iterator[tuple[str, Tensor]]:
        total = len(self.copies) + len(self.layers)
        for name in self.rewritten:
            shape = self.plan.wanted[name].shape
            yield self._stored_as(name), self._read(self._source(name), shape)
        for done, name in enumerate(self.copies, 1):
            yield name, self.tensors.read(name)
            progress(done, total)
        for done, layer in enumerate(self.layers, len(self.copies) + 1):
            yield from self._tensors_of(layer, self._quantized(layer))
            progress(done, total)

    def config(self) -> dict[str, object]:
        """The source's own, with only what has changed."""
        config = read_json(self.folder / CONFIG)
        if not config.get("dtype") and not config.get("torch_dtype"):
            config["dtype"] = str(self.model.dtype).removeprefix("torch.")
        config["architectures"] = config.get("architectures") or [type(self.model).__name__]
        for each in (config, config.get("text_config")) if self.unties else ():
            if isinstance(each, dict):
                each["tie_word_embeddings"] = False
        for key in (schemes.FLOATS_KEY, schemes.HEAD_KEY):
            config.pop(key, None)
        if unused := self.plan.unexpected([]):
            config[UNUSED_KEY] = unused
        is_an_embedder = (self.folder / "modules.json").exists() or not self.model.can_generate()
        return config | self.description.config_entries(is_an_embedder)
