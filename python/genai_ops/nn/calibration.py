"""Finds a fixed scale for each layer's input, from the largest magnitude that it sees."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.runtime.loading import own_tensors
from genai_ops.weights.recipes import FORMATS

Batches = Iterable[Tensor | Mapping[str, Any]]
"""Each is a model's first argument, or all its arguments by name."""


def check_calibration(caller: str, recipe: str, batches: Batches) -> None:
    if not FORMATS[recipe].quantizes_input:
        raise ValueError(
            f"{caller}: calibration sets the scales of quantized inputs, "
            f"but the {recipe} recipe does not quantize them"
        )
    if not isinstance(batches, Iterable) or isinstance(batches, Tensor | Mapping | str):
        raise TypeError(
            f"{caller}: calibration is a {type(batches).__name__}, but must be a list of batches"
        )


def input_scales(
    caller: str, model: nn.Module, layers: Iterable[str], recipe: str, batches: Batches
) -> dict[str, Tensor]:
    """By the layer's name. One that no batch reaches gets none."""
    layers, largest, row = list(layers), dict[str, Tensor](), FORMATS[recipe]

    def observe(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        if x.numel():
            seen = x.abs().max().float()
            largest[name] = seen.maximum(largest.get(name, seen))

    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for name in layers:
            hook = partial(observe, name)
            undo.enter_context(
                model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
            )
        _run(caller, model.eval(), batches)
    for name, seen in largest.items():
        if not seen.isfinite():
            raise ValueError(f"{caller}: calibration gives {name} an input with NaN or infinity")
    if unseen := [name for name in layers if name not in largest]:
        warnings.warn(
            f"{caller}: calibration does not reach {len(unseen)} layers, such as {unseen[0]!r}, "
            "so they scale each input as it comes",
            stacklevel=4,
        )
    floor = row.amax_floor or torch.finfo(torch.float16).tiny
    return {
        name: seen.clamp(min=floor).reshape(1) / row.largest_input for name, seen in largest.items()
    }


def _run(caller: str, model: nn.Module, batches: Batches) -> None:
    device, count = own_tensors(model)[0].device, 0

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    for count, batch in enumerate(batches, 1):
        if isinstance(batch, Mapping):
            model(**{name: moved(value) for name, value in batch.items()})
        elif isinstance(batch, Tensor):
            model(moved(batch))
        else:
            raise TypeError(
                f"{caller}: calibration[{count - 1}] is a {type(batch).__name__}, "
                "but must be a tensor, or a dict of the model's arguments"
            )
    if not count:
        raise ValueError(f"{caller}: calibration has no batch")
