"""One call of `from_pretrained`: which layers run quantized, and which tensors we read for them."""

from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.accelerate import get_device

from genai_ops.checkpoints import schemes
from genai_ops.checkpoints.files import Tensors, is_ours
from genai_ops.checkpoints.mixed_weights import StoredMixedWeight
from genai_ops.checkpoints.models import guard_weight_readers, quantize_head
from genai_ops.checkpoints.names import Names
from genai_ops.checkpoints.plan import Plan, Step
from genai_ops.checkpoints.streaming import Stream, weight_names
from genai_ops.nn import selection
from genai_ops.nn.calibration import input_moments, input_scales
from genai_ops.nn.convert import is_quantized, set_activations
from genai_ops.nn.experts import is_fused_experts
from genai_ops.nn.floats import has_hooks, is_conv1d, is_linear, is_plain
from genai_ops.runtime import core
from genai_ops.runtime.files import BadFileError
from genai_ops.runtime.host import release_freed_memory
from genai_ops.weights.recipes import FORMATS

_STEPS_BETWEEN_TRIMS = 16


class Load:
    """`config` is a `GenAIOpsConfig`."""

    def __init__(self, model: Any, config: Any, tensors: Tensors | None, names: Names) -> None:
        self.model, self.config, self.names = model, config, names
        self.caller = "load_model" if config._is_strict else "from_pretrained"
        spread = getattr(model.config, "distributed_config", None)
        if spread and (spread.dp_size > 1 or spread.pp_size > 1):
            raise ValueError(
                f"{self.caller}: distributed_config asks for FSDP or a pipeline, "
                "but quantized layers run only with tensor and expert parallelism"
            )
        self.folder = tensors.shards[0].parent if tensors else Path(str(model.name_or_path))
        if tensors is None and config._schemes:
            raise BadFileError(f"{self.folder}: a quantized checkpoint must be in safetensors")
        if config.recipe is None and not config._schemes:
            raise BadFileError(f"{self.folder}: it is not quantized, and recipe is None")
        self.plan = tensors and Plan(model, tensors, names, config._schemes)
        self.selection = selection.Selection(model)
        self.fixed_scales: dict[str, float] = {}
        is_mixed = config.recipe is not None and FORMATS[config.recipe].is_mixed
        will_refit = is_mixed and config._calibration is not None
        self.stream = Stream(self.caller, model, self._recipes(), will_refit)
        self.steps: dict[str, Step] = {}
        if self.plan:
            self._check(self.plan)
            self.steps = self._steps_to_take(self.plan)
        self.done = 0

    def _recipes(self) -> dict[str, str]:
        recipe, names = self.config.recipe, self.selection.names
        if recipe:
            self.reasons = self.selection.choose(self.caller, recipe, self.config.skip)
            return {names[layer][0]: recipe for layer, why in self.reasons.items() if not why}
        self.reasons = {layer: self._why_float(layer, each[0]) for layer, each in names.items()}
        recipes = {names[layer][0]: "" for layer, why in self.reasons.items() if not why}
        for stored, (recipe, fixed) in schemes.stored_as_floats(self.folder, self.model).items():
            path = self.names.route(stored)[0].rpartition(".")[0]
            layer = self.plan and self.plan.modules.get(path)
            if layer is not None and layer in names and not self._why_skipped(layer):
                recipes[path], self.reasons[layer] = recipe, ""
                self.fixed_scales |= {} if fixed is None else {path: fixed}
        return recipes

    def _why_skipped(self, layer: nn.Module) -> str:
        """The default, which names the head, does not undo what a checkpoint's writer chose."""
        skip = [each for each in self.config.skip if each != selection.HEAD]
        return self.selection.why_skipped(layer, skip)

    def _why_float(self, layer: nn.Module, path: str) -> str:
        """Of a layer in a quantized checkpoint, whose writer has made the choice."""
        assert self.plan
        if why := self._why_skipped(layer):
            return why
        steps = [self.plan.step_of.get(name) for name in weight_names(path, layer)]
        if not all(step and len(step.weights) == len(step.inputs) for step in steps):
            return "the checkpoint holds it as floats"
        if not is_linear(layer):
            if not is_fused_experts(layer):
                return self.selection.why_float(layer)
            if any(step and step.converter for step in steps):
                return "transformers rearranges its weights as it loads them"
        elif layer in self.selection.readers or not is_plain(layer):
            return self.selection.why_float(layer)
        weights = [each for step in steps if step for each in step.weights]
        if mixed := [each for each in weights if isinstance(each, StoredMixedWeight)]:
            unit = core.MIXED_BLOCK_UNIT
            is_unfit = any(each.block % unit for each in mixed)
            return f"in_features is not a multiple of {unit}" if is_unfit else ""
        return "its codes are stored transposed" if is_conv1d(layer) else ""

    def _is_skipped(self, weight: str) -> bool:
        layer = self.model.get_submodule(weight.rpartition(".")[0])
        return layer in self.selection.names and bool(self._why_skipped(layer))

    def _check(self, plan: Plan) -> None:
        is_strict, kinds = self.config._is_strict, self.model.config.architectures
        if is_strict:
            plan.require_shapes()
        # Another class may bring a new head, which transformers initializes and reports.
        if is_strict or type(self.model).__name__ in (kinds or ()):
            plan.require_all(self.folder)
        plan.refuse_unused(self.config.ignore, only_scales=not is_strict)
        for name, step in plan.step_of.items():
            runs_quantized = name.rpartition(".")[0] in self.stream.recipes
            for weight in step.weights:
                if runs_quantized and name in plan.ties.values():
                    other = next(each for each, source in plan.ties.items() if source == name)
                    raise plan.tensors.error(
                        weight.codes, f"is quantized, so {other} cannot share it"
                    )
            scales = [each.input_scale for each in step.weights if each.input_scale]
            if scales and not runs_quantized and not self._is_skipped(name):
                plan.refuse_dropping(scales, self.config.ignore)
            if runs_quantized and step.weights:
                self.model.all_tied_weights_keys.pop(name, None)

    def _steps_to_take(self, plan: Plan) -> dict[str, Step]:
        tied = {name for pair in self.model.all_tied_weights_keys.items() for name in pair}

        def is_to_quantize(name: str) -> bool:
            path, _, part = name.rpartition(".")
            return path in self.stream.recipes and not part.endswith("bias") and name not in tied

        return {
            first: step
            for first, step in plan.steps.items()
            if step.weights or (plan.fits(step) and any(map(is_to_quantize, step.names)))
        }

    def claims(self) -> dict[str, str]:
        """For each tensor that we read, under the name that converters see, its step."""
        return {
            self.names.renamed(stored): name
            for name, step in self.steps.items()
            for stored in (*step.inputs, *(each for one in step.weights for each in one.names))
        }

    def element_size(self, name: str) -> float:
        """About how many bytes a quantized layer takes for each element of this weight."""
        step = self.plan.step_of.get(name) if self.plan else None
        recipe = self.stream.recipes[name.rpartition(".")[0]]
        row = FORMATS[recipe or (step.weights[0].recipe if step else "rowwise")]
        return row.bits / 8 + (row.scale.itemsize / row.block[1] if row.is_mixed else 0)

    def _device(self, device_map: Any, name: str) -> Any:
        device_map = device_map or {"": "cpu"}
        device, places = get_device(device_map, name), set(map(str, device_map.values()))
        is_offloaded = device == "disk" or (str(device) == "cpu" and places - {"cpu", "disk"})
        if is_offloaded and name.rpartition(".")[0] in self.stream.recipes:
            raise ValueError(
                f"{self.caller}: device_map offloads {name} to {device!r}, but a quantized "
                "layer must stay on the device that runs it"
            )
        return "cpu" if device == "disk" else device

    def step(self, first: str, loading_info: Any, device_map: Any) -> dict[str, Tensor]:
        floats: dict[str, Tensor] = {}
        with torch.no_grad():
            for name, source in self.steps[first].sources(self.model).items():
                value = self.stream.load(name, source, self._device(device_map, name))
                floats |= {} if value is None else {name: value}
                loading_info.missing_keys.discard(name)
        self.done += 1
        if self.done % _STEPS_BETWEEN_TRIMS == 0:
            release_freed_memory()
        self.config._progress(self.done, len(self.steps) + 1)
        return floats

    def finish(self, device_map: Any) -> None:
        model, recipe, batches = self.model, self.config.recipe, self.config._calibration
        for path in self.stream.recipes:
            self._device(device_map, weight_names(path, model.get_submodule(path))[0])
        with torch.no_grad():
            tally = self.stream.finish(self.selection.names.__getitem__)
        release_freed_memory()
        if self.plan:
            with self.plan.tensors:
                self._unmap(self.plan)
        self._restore_the_head()
        if not recipe and not is_quantized(model):
            raise BadFileError(f"{self.folder}: it has no quantized linear layer")
        selection.record(model, self.reasons)
        guard_weight_readers(model)
        for path, fixed in self.fixed_scales.items():
            layer = model.get_submodule(path)
            layer.input_scale = layer.weight_scale.new_tensor([fixed])
        layers = [
            path
            for path in self.stream.recipes
            if hasattr(model.get_submodule(path), "input_scale")
        ]
        if self.stream.will_refit:
            self._refit(input_moments(self.caller, model, layers, batches))
        elif recipe and batches is not None:
            for path, scale in input_scales(self.caller, model, layers, recipe, batches).items():
                model.get_submodule(path).input_scale = scale
        if (activations := self.config.activations) and (not recipe or FORMATS[recipe].bits == 4):
            set_activations(self.caller, model, activations)
        tally.report(len(self.reasons) - tally.layers)
        self.config._progress(len(self.steps) + 1, len(self.steps) + 1)

    def _restore_the_head(self) -> None:
        """One that is sharded, offloaded or in `skip` stays as the floats that it was saved in."""
        was_quantized = vars(self.model.config).pop(schemes.HEAD_KEY, False)
        if not was_quantized or not is_ours(schemes.files_in(self.folder)):
            return
        head = self.model.get_output_embeddings()
        is_wanted = head in self.selection.names and not self._why_skipped(head)
        if is_wanted and type(head.weight) is nn.Parameter and not has_hooks(head):
            quantize_head(self.model)

    @torch.no_grad()
    def _refit(self, moments: dict[str, Tensor]) -> None:
        """The plainly rounded model has shown each layer's inputs. Its floats are read again."""
        of_steps = (
            each for step in self.steps.values() for each in step.sources(self.model).items()
        )
        for name, source in chain(self.stream.held.items(), of_steps):
            if name.endswith(".weight") and (path := name.removesuffix(".weight")) in moments:
                self.stream.refit(name, source, moments.pop(path))
        self.stream.held.clear()
        if self.plan:
            self.plan.tensors.__exit__()
        release_freed_memory()

    def _unmap(self, plan: Plan) -> None:
        """A tensor that needed no conversion is a view of its file, and would change with it."""
        held = dict(self.model.named_parameters(remove_duplicate=False))
        held |= dict(self.model.named_buffers(remove_duplicate=False))
        for name, step in plan.steps.items():
            tensor, stored = held.get(name), min(step.inputs)
            is_plain_tensor = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu  # type: ignore[union-attr]
            if tensor is None or not is_plain_tensor or name in self.steps:
                continue
            if not tensor.untyped_storage().resizable():
                is_same = step.is_direct and plan.fits(step)
                tensor.data = plan.tensors.read(stored) if is_same else tensor.data.clone()
