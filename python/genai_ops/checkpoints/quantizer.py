"""The quantizer that transformers' `from_pretrained` runs for a `GenAIOpsConfig`.

Transformers finds the files, builds the model, and loads its float tensors. The weights of
quantized layers are taken out of its hands, and read one at a time with no file left mapped.
"""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from genai_ops.checkpoints import schemes
from genai_ops.checkpoints.files import Tensors
from genai_ops.checkpoints.models import guard_weight_readers
from genai_ops.checkpoints.names import Names
from genai_ops.checkpoints.plan import Plan, Step
from genai_ops.checkpoints.streaming import Stream, weight_names
from genai_ops.nn import selection
from genai_ops.nn.calibration import Batches, check_calibration, input_scales
from genai_ops.nn.convert import is_quantized
from genai_ops.nn.experts import is_fused_experts
from genai_ops.nn.floats import is_conv1d, is_linear, is_plain
from genai_ops.runtime.files import BadFileError
from genai_ops.weights.recipes import check_recipe

METHOD = "genai_ops"


@register_quantization_config(METHOD)
class GenAIOpsConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantize a float model as it loads, as `quantize_model` would.

    Args:
        ignore: Patterns, such as "*.k_scale", of a quantized checkpoint's scales to leave unused.
        calibration: As for `quantize_model`, but the batches run on the quantized model.
    """

    def __init__(
        self,
        recipe: str | None = "rowwise",
        skip: Iterable[str] = ("lm_head",),
        *,
        ignore: Iterable[str] = (),
        calibration: Batches | None = None,
        quant_method: str = METHOD,
    ) -> None:
        caller = type(self).__name__
        if recipe is not None:
            check_recipe(caller, recipe)
        if calibration is not None:
            if recipe is None:
                raise ValueError(f"{caller}: calibration needs a recipe, and a float model")
            check_calibration(caller, recipe, calibration)
        self.quant_method, self.recipe = METHOD, recipe  # type: ignore[assignment]
        self.skip = selection.checked_skip(caller, skip)
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self._calibration = calibration
        self._schemes: schemes.Schemes | None = None
        self._is_strict, self._progress = False, _no_progress

    def for_a_checkpoint(
        self,
        scheme_of: schemes.Schemes | None,
        is_strict: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> "GenAIOpsConfig":
        """A copy for one load. With `is_strict`, a float tensor that nothing uses is an error."""
        other = copy.copy(self)
        other._schemes, other._is_strict = scheme_of, is_strict
        other._progress, other.recipe = progress or _no_progress, None if scheme_of else self.recipe
        return other

    def to_dict(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self).items() if name[0] != "_"}

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def __deepcopy__(self, _: object) -> "GenAIOpsConfig":
        return copy.copy(self)  # Transformers copies its configs, and batches may be a generator.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GenAIOpsConfig) and self.to_dict() == other.to_dict()


def _no_progress(done: int, total: int) -> None:
    pass


class _Claim(WeightConverter):
    """Catches the tensors that we read ourselves, and calls `load` in place of reading them."""

    def __init__(self, targets: dict[str, str], load: Callable[[str, Any], Any]) -> None:
        super().__init__(METHOD, METHOD, [None])  # type: ignore[list-item]
        self._targets, self._load = targets, load

    def __deepcopy__(self, _: object) -> "_Claim":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self._targets.get(source_key)
        return (target, METHOD) if target else (source_key, None)

    def add_tensor(self, *_: Any) -> None:  # type: ignore[override]
        pass

    def convert(self, layer_name: str, *_: Any, loading_info: Any = None, **__: Any) -> Any:  # type: ignore[override]
        return self._load(layer_name, loading_info)


@register_quantizer(METHOD)
class GenAIOpsQuantizer(HfQuantizer):
    quantization_config: GenAIOpsConfig
    # Autograd reaches whatever is left float, adapters included.
    is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, quantization_config: GenAIOpsConfig, **_: Any) -> None:
        # To transformers it is never quantized already, so that it reads nothing ahead.
        super().__init__(quantization_config, pre_quantized=False)
        self._device_map: Any = None
        self._load: _Load | None = None

    def is_serializable(self) -> bool:
        return False  # Not by transformers. The model's `save_pretrained` is `save_model`.

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        self._device_map = device_map  # It is called again once "auto" has been worked out.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._files = [Path(each) for each in kwargs.get("checkpoint_files") or ()]
        self._tensors = None
        if self._files and self._files[0].suffix == ".safetensors":
            self._tensors = Tensors.holding(self._files)
            kwargs["checkpoint_files"][:] = map(str, self._tensors.shards)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if self._load is not None or is_quantized(model):  # An adapter is being loaded.
            return weight_conversions
        names = Names(model, weight_conversions)
        load = self._load = _Load(model, self.quantization_config, self._tensors, names)
        claim = _Claim(load.claims(), lambda name, info: load.step(name, info, self._device_map))
        return [claim, *weight_conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        path, _, part = param_name.rpartition(".")
        is_ours = self._load and path in self._load.stream.recipes and part != "bias"
        return 1 if is_ours else param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        load, self._load, self._tensors = self._load, None, None
        assert load
        load.finish(self._device_map)
        self.quantization_config = GenAIOpsConfig(**self.quantization_config.to_dict())
        model.config.quantization_config = self.quantization_config
        return model


class _Load:
    """One call of `from_pretrained`."""

    def __init__(
        self, model: Any, config: GenAIOpsConfig, tensors: Tensors | None, names: Names
    ) -> None:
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
        self.stream = Stream(self.caller, model, self._recipes())
        self.steps: dict[str, Step] = {}
        if self.plan:
            self._check(self.plan)
            self.steps = {name: step for name, step in self.plan.steps.items() if self._takes(step)}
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
            if self.plan and (layer := self.plan.modules.get(path)) in names:
                recipes[path], self.reasons[layer] = recipe, ""
                self.fixed_scales |= {} if fixed is None else {path: fixed}
        return recipes

    def _why_float(self, layer: nn.Module, path: str) -> str:
        """Of a layer in a quantized checkpoint, whose writer has made the choice."""
        assert self.plan
        steps = [self.plan.step_of.get(name) for name in weight_names(path, layer)]
        if not all(step and len(step.weights) == len(step.inputs) for step in steps):
            return "the checkpoint holds it as floats"
        if not is_linear(layer):
            is_direct = is_fused_experts(layer) and all(step and step.experts for step in steps)
            kinds = {each.scheme.kind for step in steps if step for each in step.weights}
            return "" if is_direct and kinds == {"float"} else "no grouped GEMM runs these experts"
        if layer in self.selection.readers or not is_plain(layer):
            return self.selection.why_float(layer)
        return "its codes are stored transposed" if is_conv1d(layer) else ""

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
            plan.refuse_dropping([] if runs_quantized else scales, self.config.ignore)
            if runs_quantized and step.weights:
                self.model.all_tied_weights_keys.pop(name, None)

    def _takes(self, step: Step) -> bool:
        assert self.plan
        tied = {name for pair in self.model.all_tied_weights_keys.items() for name in pair}
        return bool(step.weights) or (
            self.plan.fits(step)
            and any(
                name.rpartition(".")[0] in self.stream.recipes
                and not name.endswith(".bias")
                and name not in tied
                for name in step.names
            )
        )

    def claims(self) -> dict[str, str]:
        """For each tensor that we read, under the name that converters see, its step."""
        return {
            self.names.renamed(stored): name
            for name, step in self.steps.items()
            for stored in (*step.inputs, *(each for one in step.weights for each in one.names))
        }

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
        floats = {}
        with torch.no_grad():
            for name, source in self.steps[first].sources(self.model).items():
                value = self.stream.load(name, source, self._device(device_map, name))
                floats |= {} if value is None else {name: value}
                loading_info.missing_keys.discard(name)
        self.done += 1
        self.config._progress(self.done, len(self.steps) + 1)
        return floats

    def finish(self, device_map: Any) -> None:
        model, recipe, batches = self.model, self.config.recipe, self.config._calibration
        for path in self.stream.recipes:
            self._device(device_map, weight_names(path, model.get_submodule(path))[0])
        with torch.no_grad():
            tally = self.stream.finish(self.selection.names.__getitem__)
        if self.plan:
            with self.plan.tensors:
                self._unmap(self.plan)
        if not recipe and not is_quantized(model):
            raise BadFileError(f"{self.folder}: it has no quantized linear layer")
        selection.record(self.reasons)
        guard_weight_readers(model)
        for path, fixed in self.fixed_scales.items():
            layer = model.get_submodule(path)
            layer.input_scale = layer.weight_scale.new_tensor([fixed])
        if recipe and batches is not None:
            layers = [
                path
                for path in self.stream.recipes
                if hasattr(model.get_submodule(path), "input_scale")
            ]
            for path, scale in input_scales(self.caller, model, layers, recipe, batches).items():
                model.get_submodule(path).input_scale = scale
        tally.report(len(self.reasons) - tally.layers)
        self.config._progress(len(self.steps) + 1, len(self.steps) + 1)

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
