"""Swaps a model's linear layers for FP8 ones."""

import re
import warnings
import weakref
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar, cast

from torch import nn

from genai_ops._loading import require_own_memory
from genai_ops.nn._recipes import check_recipe
from genai_ops.nn.experts import Fp8Experts, is_fused_experts
from genai_ops.nn.linear import Fp8Linear, check_weight

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model, recipe: str = "rowwise", skip: Iterable[str] = ("lm_head",)
) -> Model:
    """Replace the model's `nn.Linear` layers with `Fp8Linear`, in place. Returns the model.

    A transformers model's fused experts become `Fp8Experts`.

    A `skip` entry matches whole parts of a layer's dotted name, and may hold `*` and `?`:
    "lm_head", "layers.0" and "*_proj" all work. Subclasses of `nn.Linear` are left alone, since
    they may compute something else. Every layer is checked before any is replaced.
    """
    check_recipe("quantize_model", recipe)
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model: model must be a Module, not {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise TypeError(
            "quantize_model: model is itself a Linear, which cannot be replaced in place; "
            "use Fp8Linear.from_float"
        )
    layers = names_to_convert(model, skip)
    for name, *_ in layers:
        linear = model.get_submodule(name)
        for part, weight in linear.named_parameters():
            if part != "bias":
                check_weight("quantize_model", f"{name}.{part}", weight.detach())
        require_own_memory("quantize_model", linear, f"{name}.")
        if linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear):
            raise ValueError(
                f"quantize_model: {name} has hooks, which replacing it would drop; "
                "add them afterwards, or put it in skip"
            )
    # Only names are held, so each float weight is freed as soon as its layer is replaced.
    for names in layers:
        layer = converted(model.get_submodule(names[0]), recipe)
        for name in names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layer)
    guard_weight_readers(model)
    return model


def converted(layer: nn.Module, recipe: str) -> nn.Module:
    if is_fused_experts(layer):
        return Fp8Experts.from_float(layer, recipe)
    return Fp8Linear.from_float(cast(nn.Linear, layer), recipe)


def _is_convertible(module: nn.Module) -> bool:
    return type(module) is nn.Linear or (
        hasattr(module, "gate_up_proj") and is_fused_experts(module)
    )


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _skip_patterns(model: nn.Module, skip: Iterable[str]) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"quantize_model: skip must hold names, not {type(pattern).__name__}")
        if pattern != "lm_head" and not any(_matches(name, pattern) for name in names):
            warnings.warn(f"quantize_model: skip entry {pattern!r} matches nothing", stacklevel=4)
    # A transformers model lists the layers that must not lose precision, such as T5's "wo".
    return [*patterns, *(getattr(model, "_keep_in_fp32_modules", None) or ())]


def names_to_convert(model: nn.Module, skip: Iterable[str]) -> list[list[str]]:
    """For each layer to convert, all the names under which the model holds it."""
    modules, skip = dict(model.named_modules(remove_duplicate=False)), _skip_patterns(model, skip)
    names_of: dict[int, list[str]] = {}
    for name, module in modules.items():
        if _is_convertible(module):
            names_of.setdefault(id(module), []).append(name)
    layers = [
        names
        for names in names_of.values()
        if not any(_matches(name, pattern) for name in names for pattern in skip)
    ]
    in_reach = sum(_matrix_elements(modules[names[0]]) for names in layers)
    out_of_reach = {
        name: _matrix_elements(module)
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
        and not _is_convertible(module)
        and not any(_matches(name, pattern) for pattern in skip)
    }
    if not layers:
        warnings.warn("quantize_model: model has no nn.Linear layer to convert", stacklevel=3)
    elif sum(out_of_reach.values()) > in_reach:
        largest = max(out_of_reach, key=out_of_reach.__getitem__)
        warnings.warn(
            "quantize_model: most weights are not in nn.Linear layers and stay as they are, "
            f"such as those of {largest!r} ({type(modules[largest]).__name__})",
            stacklevel=3,
        )
    return layers


def _matrix_elements(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters(recurse=False) if tensor.dim() > 1)


def _save_pretrained(
    model: nn.Module,
    save_directory: Any,
    is_main_process: bool = True,
    *,
    max_shard_size: int | str = "2GiB",
    **options: Any,
) -> None:
    """Transformers' own would write no word of the scales, and later read the codes as weights."""
    from genai_ops.checkpoints import save_model  # It builds on this module.

    usual = {"safe_serialization": True, "state_dict": None, "push_to_hub": False, "variant": None}
    if unknown := [name for name, value in options.items() if usual.get(name, ...) is not value]:
        raise TypeError(f"save_pretrained: an FP8 model does not take {unknown[0]}; see save_model")
    if not (
        size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?)B)?", str(max_shard_size).upper())
    ):
        raise ValueError(f"save_pretrained: max_shard_size is {max_shard_size!r}, not like '5GB'")
    unit = (1024 if size[3] else 1000) ** " KMGT".index(size[2] or " ")
    if is_main_process:
        save_model(model, save_directory, max_shard_bytes=int(float(size[1]) * unit))


class _SavePretrained:
    """A method for one model, which does not keep it alive.

    A bound method would make a cycle, and the weights would outlive `del model`. A weak reference
    alone would be dead in `load_model(...).save_pretrained(...)`. So this holds a twin that shares
    the model's attributes, and leaves those when the model goes.
    """

    def __init__(self, model: nn.Module) -> None:
        attributes = vars(model)
        self._twin = object.__new__(type(model))
        object.__setattr__(self._twin, "__dict__", attributes)
        self._original = weakref.ref(model, lambda _: attributes.pop("save_pretrained", None))

    @property
    def _model(self) -> nn.Module:
        original = self._original()
        return self._twin if original is None else original

    def __call__(self, *arguments: Any, **options: Any) -> None:
        _save_pretrained(self._model, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)


def _refuse_to_save(*_: Any, **__: Any) -> None:
    """Pickled models may hold this name."""
    raise RuntimeError("save_pretrained: call genai_ops.save_model on this model")


def guard_weight_readers(model: nn.Module) -> None:
    """Stops the known code that would take FP8 codes for float weights."""
    for module in model.modules():
        if not holds_fp8(module):
            continue
        # Torch's fused encoder reads its layers' weights, where it should call the layers.
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        if hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = _SavePretrained(module)


def holds_fp8(module: nn.Module) -> bool:
    return any(isinstance(child, Fp8Linear | Fp8Experts) for child in module.modules())
