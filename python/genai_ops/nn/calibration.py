"""Runs a model on sample batches, to learn what each layer's inputs are like."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.runtime.loading import own_tensors
from genai_ops.weights.recipes import FORMATS

Batches = Iterable[Tensor | Mapping[str, Any]]
"""Each is a model's first argument, or all its arguments by name."""
_WIDEST_MOMENTS = 1280  # All of XᵀX could take more memory than the model.


def check_calibration(caller: str, recipe: str, batches: Batches) -> None:
    if not (FORMATS[recipe].quantizes_input or FORMATS[recipe].is_mixed):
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
    largest, row = dict[str, Tensor](), FORMATS[recipe]

    def observe(name: str, x: Tensor) -> None:
        seen = x.abs().max().float()
        largest[name] = seen.maximum(largest.get(name, seen))

    _observe(caller, model, layers, batches, observe, largest, "scale each input as it comes")
    floor = row.amax_floor or torch.finfo(torch.float16).tiny
    return {
        name: seen.clamp(min=floor).reshape(1) / row.largest_input for name, seen in largest.items()
    }


def input_moments(
    caller: str, model: nn.Module, layers: Iterable[str], batches: Batches
) -> dict[str, Tensor]:
    """By the layer's name, the blocks on the diagonal of its inputs' XᵀX: [blocks, side, side]."""
    moments: dict[str, Tensor] = {}
    latest: list[Any] = [None] * 3

    def observe(name: str, x: Tensor) -> None:
        before = moments.get(name)
        # Layers that have always had the same input, as q, k and v do, share one tensor.
        if (
            latest[1] is not before
            or latest[0] is None
            or latest[0].device != x.device
            or not torch.equal(latest[0], x)
        ):
            k = x.shape[-1]
            count = next(i for i in range(-(-k // _WIDEST_MOMENTS), k + 1) if k % i == 0)
            parts = x.reshape(-1, count, k // count).transpose(0, 1).float()
            with torch.autocast(x.device.type, enabled=False):
                products = parts.mT @ parts
            latest[:] = x.clone(), before, products if before is None else products.add_(before)
        moments[name] = latest[2]

    _observe(caller, model, layers, batches, observe, moments, "are rounded without it")
    return moments


def _observe(
    caller: str,
    model: nn.Module,
    layers: Iterable[str],
    batches: Batches,
    observe: Callable[[str, Tensor], None],
    results: dict[str, Tensor],
    otherwise: str,
) -> None:
    """`observe` takes each input of each layer, and fills `results`."""
    layers = list(layers)

    def hook(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (x := args[0] if args else next(iter(kwargs.values()))).numel():
            observe(name, x)

    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for name in layers:
            layer = model.get_submodule(name)
            undo.enter_context(
                layer.register_forward_pre_hook(partial(hook, name), with_kwargs=True)
            )
        _run(caller, model.eval(), batches)
    for name, seen in results.items():
        if not seen.isfinite().all():
            raise ValueError(f"{caller}: calibration gives {name} an input with NaN or infinity")
    if unseen := [name for name in layers if name not in results]:
        warnings.warn(
            f"{caller}: calibration does not reach {len(unseen)} layers, such as {unseen[0]!r}, "
            f"so they {otherwise}",
            stacklevel=5,
        )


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
