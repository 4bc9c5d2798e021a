"""Swaps a model's linear layers for FP8 ones."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NoReturn, TypeVar, cast

from torch import nn

from genai_ops.nn._recipes import check_recipe
from genai_ops.nn.linear import Fp8Linear, check_convertible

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
    layers = _names_to_convert(model, _skip_patterns(model, skip))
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
        layer = Fp8Linear.from_float(cast(nn.Linear, model.get_submodule(names[0])), recipe)
        for name in names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layer)
    _guard_weight_readers(model)
    return model


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _skip_patterns(model: nn.Module, skip: Iterable[str]) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"quantize_model: skip must hold names, not {type(pattern).__name__}")
        if pattern != "lm_head" and not any(_matches(name, pattern) for name in names):
            warnings.warn(f"quantize_model: skip entry {pattern!r} matches nothing", stacklevel=3)
    # A transformers model lists the layers that must not lose precision, such as T5's "wo".
    return [*patterns, *(getattr(model, "_keep_in_fp32_modules", None) or ())]


def _names_to_convert(model: nn.Module, skip: list[str]) -> list[list[str]]:
    """For each layer to convert, all the names under which the model holds it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names_of: dict[int, list[str]] = {}
    for name, module in modules.items():
        if type(module) is nn.Linear:
            names_of.setdefault(id(module), []).append(name)
    layers = [
        names
        for names in names_of.values()
        if not any(_matches(name, pattern) for name in names for pattern in skip)
    ]
    converted = sum(_matrix_elements(modules[names[0]]) for names in layers)
    out_of_reach = {
        name: _matrix_elements(module)
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
        and type(module) is not nn.Linear
        and not any(_matches(name, pattern) for pattern in skip)
    }
    if not layers:
        warnings.warn("quantize_model: model has no nn.Linear layer to convert", stacklevel=3)
    elif sum(out_of_reach.values()) > converted:
        largest = max(out_of_reach, key=out_of_reach.__getitem__)
        warnings.warn(
            "quantize_model: most weights are not in nn.Linear layers and stay as they are, "
            f"such as those of {largest!r} ({type(modules[largest]).__name__})",
            stacklevel=3,
        )
    return layers


def _matrix_elements(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters(recurse=False) if tensor.dim() > 1)


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "save_pretrained: from_pretrained would read this model's FP8 codes as weights and drop "
        "their scales; save its state_dict(), and load that after quantize_model"
    )


def _guard_weight_readers(model: nn.Module) -> None:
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
            vars(module)["save_pretrained"] = _refuse_to_save


def holds_fp8(module: nn.Module) -> bool:
    return any(isinstance(child, Fp8Linear) for child in module.modules())
