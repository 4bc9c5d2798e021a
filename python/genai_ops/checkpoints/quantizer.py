"""The quantizer that transformers' `from_pretrained` runs for a `GenAIOpsConfig`.

Transformers finds the files, builds the model, and loads its float tensors. The weights of
quantized layers are taken out of its hands, and read one at a time with no file left mapped.
"""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from genai_ops.checkpoints import schemes
from genai_ops.checkpoints.files import Tensors
from genai_ops.checkpoints.loading import Load
from genai_ops.checkpoints.names import Names
from genai_ops.nn import selection
from genai_ops.nn.calibration import Batches, check_calibration
from genai_ops.nn.convert import is_quantized
from genai_ops.weights.recipes import check_activations, check_recipe

METHOD = "genai_ops"


@register_quantization_config(METHOD)
class GenAIOpsConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` quantize a float model as it loads, as `quantize_model` would.

    Args:
        ignore: Patterns, such as "*.k_scale", of a quantized checkpoint's scales to leave unused.
        calibration: As for `quantize_model`, but the batches run on the quantized model.
        activations: "int8" multiplies 4-bit weights in integers. For a checkpoint that is
            quantized already, pass None as the recipe.
    """

    activations: str | None = None  # Pickled models may lack it.

    def __init__(
        self,
        recipe: str | None = "rowwise",
        skip: Iterable[str] = ("lm_head",),
        *,
        ignore: Iterable[str] = (),
        calibration: Batches | None = None,
        quant_method: str = METHOD,
        activations: str | None = None,
    ) -> None:
        caller = type(self).__name__
        if recipe is not None:
            check_recipe(caller, recipe)
            check_activations(caller, recipe, activations)
        elif activations not in (allowed := (None, "bf16", "int8")):
            raise ValueError(
                f"{caller}: activations is {activations!r}, but must be one of {allowed}"
            )
        if calibration is not None:
            if recipe is None:
                raise ValueError(f"{caller}: calibration needs a recipe, and a float model")
            check_calibration(caller, recipe, calibration)
        self.quant_method, self.recipe = METHOD, recipe  # type: ignore[assignment]
        self.skip = selection.checked_skip(caller, skip)
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self.activations, self._calibration = activations, calibration
        self._schemes: schemes.Schemes | None = None
        self._is_strict = False
        self._progress: Callable[[int, int], None] = _no_progress

    def _for_a_checkpoint(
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

    def get(self, name: str, default: Any = None) -> Any:
        """Transformers takes it for a dict when a model's config is passed to another load."""
        return self.to_dict().get(name, default)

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

    def add_tensor(self, *_: Any) -> None:
        pass

    def convert(self, layer_name: str, *_: Any, loading_info: Any = None, **__: Any) -> Any:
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
        self._load: Load | None = None

    def is_serializable(self) -> bool:
        return False  # Not by transformers. The model's `save_pretrained` is `save_model`.

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        self._device_map = device_map  # It is called again once "auto" has been worked out.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = [Path(each) for each in kwargs.get("checkpoint_files") or ()]
        self._tensors = None
        if files and files[0].suffix == ".safetensors":
            self._tensors = Tensors.holding(files)
            kwargs["checkpoint_files"][:] = map(str, self._tensors.shards)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if self._load is not None or is_quantized(model):  # An adapter is being loaded.
            return weight_conversions
        names = Names(model, weight_conversions)
        load = self._load = Load(model, self.quantization_config, self._tensors, names)
        claim = _Claim(load.claims(), lambda name, info: load.step(name, info, self._device_map))
        return [claim, *weight_conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        path, _, part = param_name.rpartition(".")
        if self._load and path in self._load.stream.recipes and not part.endswith("bias"):
            return self._load.element_size(param_name)
        return param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        load, self._load, self._tensors = self._load, None, None
        assert load
        load.finish(self._device_map)
        self.quantization_config = GenAIOpsConfig(**self.quantization_config.to_dict())
        model.config.quantization_config = self.quantization_config
        if load.config._is_strict or load.config.recipe is None:
            del model.config.quantization_config  # So that the config can build a float model.
        return model
