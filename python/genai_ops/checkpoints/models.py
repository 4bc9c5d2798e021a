"""Quantizes a model in place, and keeps transformers' methods true for it."""

import re
import weakref
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from genai_ops.checkpoints.save import save_model
from genai_ops.nn import QuantizedExperts, QuantizedLinear
from genai_ops.nn.calibration import Batches
from genai_ops.nn.convert import is_quantized, quantized_elements, replace_layers
from genai_ops.nn.embedding import TiedEmbedding
from genai_ops.nn.head import replace_head
from genai_ops.runtime.extras import require_transformers_for

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    recipe: str = "rowwise",
    skip: Iterable[str] = ("lm_head",),
    *,
    calibration: Batches | None = None,
    activations: str | None = None,
) -> Model:
    """Replace the model's linear layers with `QuantizedLinear`, in place. Returns the model.

    A transformers model's experts become `QuantizedExperts`. An FP8 recipe gives the subclasses
    `Fp8Linear` and `Fp8Experts`. Every layer is checked before any is replaced. `skipped_layers`
    says which stay float, and why.

    Args:
        skip: Each entry matches whole parts of a layer's dotted name, and may hold `*` and `?`, as
            "layers.0" and "*_proj" do. "lm_head" stands for every output head.
        calibration: Input tensors, or dicts of `forward`'s arguments. The float model runs on
            them. A 4-bit or MX weight is then rounded to suit what its layer saw, and any other
            linear layer gets a fixed input scale.
        activations: "int8" multiplies 4-bit weights in integers, which is faster on a CPU.
    """
    require_transformers_for("quantize_model", model)
    replace_layers(model, recipe, skip, calibration, activations)
    guard_weight_readers(model)
    return model


def quantize_head(model: Model) -> Model:
    """Hold a transformers model's output head in INT8, in place. Returns the model.

    An embedding that is tied to the head shares its codes. The head's input is not rounded to INT8.
    """
    require_transformers_for("quantize_head", model)
    # Transformers works out ties from the parameters' names, so it must see the float layers.
    inner: list[Any] = list(model.modules()) if isinstance(model, nn.Module) else []
    ties = {each: _ties_of(each) for each in inner if "all_tied_weights_keys" in vars(each)}
    replace_head("quantize_head", model)
    for each, tied in ties.items():
        _untie_quantized_layers(each, tied)
    guard_weight_readers(model)
    return model


def _num_parameters(model: Any, only_trainable: bool = False, *rest: Any, **options: Any) -> int:
    floats = type(model).num_parameters(model, only_trainable, *rest, **options)
    return floats + (0 if only_trainable else quantized_elements(model))


def _save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True, **options: Any
) -> None:
    """Transformers' own would write no word of the scales, and later read the codes as weights."""
    if getattr(model, "_hf_peft_config_loaded", False):  # It then writes only the adapter.
        return type(model).save_pretrained(
            model, save_directory, is_main_process=is_main_process, **options
        )
    max_shard_size = options.pop("max_shard_size", "2GiB")
    usual = {"safe_serialization": True, "state_dict": None, "push_to_hub": False, "variant": None}
    if unknown := [name for name, value in options.items() if usual.get(name, ...) is not value]:
        raise TypeError(f"save_pretrained: a quantized model takes no {unknown[0]}; see save_model")
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?)B)?", str(max_shard_size).upper())
    if not size:
        raise ValueError(f"save_pretrained: max_shard_size is {max_shard_size!r}, not like '5GB'")
    unit = (1024 if size[3] else 1000) ** " KMGT".index(size[2] or " ")
    if is_main_process:
        save_model(model, save_directory, max_shard_bytes=int(float(size[1]) * unit))


class _Method:
    """A method for one model, which does not keep it alive.

    A bound method would make a cycle, and the weights would outlive `del model`. A weak reference
    alone would be dead in `load_model(...).save_pretrained(...)`. So this holds a twin that shares
    the model's attributes, and leaves those when the model goes.
    """

    name: str

    def __init__(self, model: nn.Module) -> None:
        attributes, name = vars(model), self.name
        self._twin = object.__new__(type(model))
        object.__setattr__(self._twin, "__dict__", attributes)
        self._original = weakref.ref(model, lambda _: attributes.pop(name, None))

    @property
    def _model(self) -> nn.Module:
        original = self._original()
        return self._twin if original is None else original

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)


class _SavePretrained(_Method):
    name = "save_pretrained"

    def __call__(self, *arguments: Any, **options: Any) -> None:
        _save_pretrained(self._model, *arguments, **options)


class _NumParameters(_Method):
    name = "num_parameters"

    def __call__(self, *arguments: Any, **options: Any) -> int:
        return _num_parameters(self._model, *arguments, **options)


def _refuse_to_save(*_: Any, **__: Any) -> None:
    """Pickled models may hold this name."""
    raise RuntimeError("save_pretrained: call genai_ops.save_model on this model")


def refuse_to_merge(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "merging an adapter into a quantized layer would round most of it away; "
        "merge it into the float model, and quantize that"
    )


def _ties_of(model: Any) -> dict[str, str]:
    return model.get_expanded_tied_weights_keys(all_submodels=True)


def _untie_quantized_layers(model: Any, tied: dict[str, str]) -> None:
    """So that a later `tie_weights` leaves them alone."""
    kept = {
        name: source
        for name, source in tied.items()
        if not any(
            isinstance(
                model.get_submodule(each.rpartition(".")[0]),
                QuantizedLinear | QuantizedExperts | TiedEmbedding,
            )
            for each in (name, source)
        )
    }
    if kept != tied:
        model._tied_weights_keys, model.all_tied_weights_keys = kept, dict(kept)


def guard_weight_readers(model: nn.Module) -> None:
    """Stops the known code that would take codes for float weights."""
    for module in model.modules():
        if not is_quantized(module):
            continue
        if hasattr(module, "adapter_layer_names"):  # PEFT would write to a copy of the codes.
            vars(module).update(merge=refuse_to_merge, unmerge=refuse_to_merge)
        if "all_tied_weights_keys" in vars(module):
            _untie_quantized_layers(module, _ties_of(module))
        # Torch's fused encoder reads its layers' weights, where it should call the layers.
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        if hasattr(type(module), "num_parameters"):
            vars(module)["num_parameters"] = _NumParameters(module)
        # PEFT's and sentence-transformers' wrappers save through the model that they hold.
        is_a_wrapper = any(hasattr(each, "all_tied_weights_keys") for each in module.modules())
        is_a_model = "all_tied_weights_keys" in vars(module)
        if hasattr(type(module), "save_pretrained") and (is_a_model or not is_a_wrapper):
            vars(module)["save_pretrained"] = _SavePretrained(module)
