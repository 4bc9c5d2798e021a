"""Swaps a model's linear layers for FP8 ones."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from genai_ops.nn.linear import Fp8Linear, check_convertible, check_recipe

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model, recipe: str = "rowwise", skip: Iterable[str] = ("lm_head",)
) -> Model:
    """Replace the model's `nn.Linear` layers with `Fp8Linear`, in place. Returns the model.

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
    layers = _names_to_convert(model, [skip] if isinstance(skip, str) else list(skip))
    for name, *_ in layers:
        linear = model.get_submodule(name)
        check_convertible("quantize_model", name, linear)
        if linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear):
            raise ValueError(
                f"quantize_model: {name} has hooks, which replacing it would drop; "
                "add them afterwards, or put it in skip"
            )
    # Only names are held, so each float weight is freed as soon as its layer is replaced.
    for names in layers:
        layer = Fp8Linear.from_float(model.get_submodule(names[0]), recipe)
        for name in names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layer)
    _disable_fused_encoders(model)
    return model


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _names_to_convert(model: nn.Module, skip: list[str]) -> list[list[str]]:
    """For each layer to convert, all the names under which the model holds it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if not isinstance(pattern, str):
            raise TypeError(f"quantize_model: skip must hold names, not {type(pattern).__name__}")
        if pattern != "lm_head" and not any(_matches(name, pattern) for name in modules):
            warnings.warn(f"quantize_model: skip entry {pattern!r} matches nothing", stacklevel=3)
    names_of: dict[int, list[str]] = {}
    for name, module in modules.items():
        if type(module) is nn.Linear:
            names_of.setdefault(id(module), []).append(name)
    layers = [
        names
        for names in names_of.values()
        if not any(_matches(name, pattern) for name in names for pattern in skip)
    ]
    if not layers:
        warnings.warn("quantize_model: model has no nn.Linear layer to convert", stacklevel=3)
    return layers


def _disable_fused_encoders(model: nn.Module) -> None:
    """Torch's fused encoder reads its layers' weights as floats, where it should call them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and _holds_fp8(module):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and _holds_fp8(module):
            module.activation_relu_or_gelu = 0


def _holds_fp8(module: nn.Module) -> bool:
    return any(isinstance(child, Fp8Linear) for child in module.modules())
