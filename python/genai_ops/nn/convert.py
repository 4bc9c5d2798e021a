"""Swaps a model's linear layers for quantized ones."""

import logging
import math
import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from genai_ops.nn.calibration import Batches, check_calibration, input_moments, input_scales
from genai_ops.nn.embedding import TiedEmbedding
from genai_ops.nn.expert_weights import ExpertWeights
from genai_ops.nn.experts import QuantizedExperts, experts_type, is_fused_experts
from genai_ops.nn.floats import has_hooks, is_conv1d, is_linear, matrix_of
from genai_ops.nn.fused_block import CALLS
from genai_ops.nn.linear import Layer, QuantizedLinear, linear_type
from genai_ops.nn.migration import accept_floats
from genai_ops.nn.selection import Selection, record
from genai_ops.runtime.loading import require_own_memory
from genai_ops.weights.checks import check_weight
from genai_ops.weights.recipes import FORMATS, check_activations, check_recipe, quantize_weight

_logger = logging.getLogger("genai_ops")
_logger.setLevel(_logger.level or logging.INFO)


def replace_layers(
    model: nn.Module,
    recipe: str,
    skip: Iterable[str],
    calibration: Batches | None = None,
    activations: str | None = None,
) -> None:
    caller = "quantize_model"
    check_recipe(caller, recipe)
    check_activations(caller, recipe, activations)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a Module, not {type(model).__name__}")
    if is_linear(model):
        raise TypeError(
            f"{caller}: model is itself a Linear, which cannot be replaced in place; "
            f"use {linear_type(recipe).__name__}.from_float"
        )
    if calibration is not None:
        check_calibration(caller, recipe, calibration)
    # Only names are held, so each float weight is freed as soon as its layer is replaced.
    layers, skipped = _chosen(model, skip, recipe)
    for name, *_ in layers:
        check_layer(caller, name, model.get_submodule(name))
    linears = [name for name, *_ in layers if is_linear(model.get_submodule(name))]
    scales, moments = {}, {}
    if calibration is not None and FORMATS[recipe].is_mixed:
        moments = input_moments(caller, model, linears, calibration)
    elif calibration is not None:
        scales = input_scales(caller, model, linears, recipe, calibration)
    tally = Tally()
    for names in layers:
        floats = model.get_submodule(names[0])
        layer = converted(floats, recipe, moments.pop(names[0], None))
        if isinstance(layer, QuantizedLinear):
            layer.input_scale, layer.activations = scales.get(names[0]), activations
        elif activations and FORMATS[recipe].bits == 4:
            set_activations(caller, layer, activations)
        tally.add(floats, layer)
        for name in names:
            swap_in(model, name, layer)
    record(model, skipped)
    tally.report(len(skipped))


def swap_in(model: nn.Module, name: str, layer: nn.Module) -> None:
    parent = model.get_submodule(name.rpartition(".")[0])
    if isinstance(layer, QuantizedExperts) and type(parent).__name__ == "Llama4TextMoe":
        from genai_ops.nn.llama4 import Llama4TextMoe

        parent.__class__ = Llama4TextMoe
        if "_old_forward" in vars(parent):  # Accelerate's hook calls this.
            vars(parent)["_old_forward"] = Llama4TextMoe.forward.__get__(parent)
    for depth in range(name.count(".") + 1):  # They would keep the float weight alive.
        vars(model.get_submodule(".".join(name.split(".")[:depth]))).pop(CALLS, None)
    model.set_submodule(name, layer)


def _chosen(
    model: nn.Module, skip: Iterable[str], recipe: str
) -> tuple[list[list[str]], dict[nn.Module, str]]:
    selection = Selection(model)
    reasons = selection.choose("quantize_model", recipe, skip)
    layers = [selection.names[layer] for layer, reason in reasons.items() if not reason]
    return layers, {layer: reason for layer, reason in reasons.items() if reason}


def names_to_convert(
    model: nn.Module, skip: Iterable[str], recipe: str = "rowwise"
) -> list[list[str]]:
    """For each layer to convert, all the names under which the model holds it."""
    return _chosen(model, skip, recipe)[0]


def check_layer(caller: str, name: str, layer: nn.Module) -> None:
    for part, weight in layer.named_parameters():
        if not part.endswith("bias") and (is_linear(layer) or "." not in part):
            check_weight(caller, f"{name}.{part}", weight.detach())
    require_own_memory(caller, layer, f"{name}.")
    if has_hooks(layer):
        raise ValueError(
            f"{caller}: {name} has hooks, which replacing it would drop; "
            "add them afterwards, or put it in skip"
        )


def converted(layer: nn.Module, recipe: str, moments: Tensor | None = None) -> nn.Module:
    if is_fused_experts(layer):
        return experts_type(recipe).from_float(layer, recipe)
    weight = quantize_weight(recipe, matrix_of(layer).contiguous(), moments)
    return standing_in(linear_type(recipe)._holding(weight, None), layer, layer.bias)


def standing_in(layer: Layer, floats: Any, bias: Any) -> Layer:
    """Gives `layer` a bias, and what the code around the float layer may ask of it."""
    if isinstance(bias, Tensor):
        layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
    for name, value in vars(floats).items():
        if not name.startswith("_") and name not in vars(layer) and not hasattr(type(layer), name):
            vars(layer)[name] = value
    layer.float_dtype, layer.was_transposed = floats.weight.dtype, is_conv1d(floats)
    if type(floats) is not nn.Linear:
        accept_floats(layer)
    return layer.train(floats.training)


def is_quantized(module: nn.Module) -> bool:
    kinds = QuantizedLinear, QuantizedExperts, TiedEmbedding
    return any(isinstance(child, kinds) for child in module.modules())


def set_activations(caller: str, model: nn.Module, activations: str) -> None:
    """For a model that is quantized already. Only its 4-bit layers have a choice."""
    layers = [each for each in model.modules() if isinstance(each, QuantizedLinear | ExpertWeights)]
    of_4_bits = [each for each in layers if each._format.bits == 4]
    for layer in of_4_bits or layers:
        check_activations(caller, layer.recipe, activations)
    for layer in of_4_bits:
        layer.activations = activations


def is_sharded(layer: nn.Module) -> bool:
    """Whether it is one rank's part of a quantized layer, as nn/parallel.py makes them."""
    is_ours = isinstance(layer, QuantizedLinear | QuantizedExperts)
    return is_ours and bool(vars(layer).keys() & {"mesh", "share"})


def quantized_elements(model: nn.Module) -> int:
    """How many weights are held as codes, which are no parameters to torch. All ranks count."""
    return sum(
        getattr(each, "whole_elements", 0) or _own_elements(each)
        for each in model.modules()
        if isinstance(each, QuantizedLinear | QuantizedExperts)
    )


def _own_elements(layer: nn.Module) -> int:
    held = (each for each in layer.modules() if isinstance(each, QuantizedLinear | ExpertWeights))
    return sum(math.prod(each._stack) * each.in_features * each.out_features for each in held)


def in_units(size: float) -> str:
    unit = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**unit:,.{int(unit > 0)}f} {('bytes', 'KiB', 'MiB', 'GiB')[unit]}"


class Tally:
    """Counts what is converted, and says so in one line."""

    def __init__(self) -> None:
        self.layers = self.before = self.after = 0

    def add(self, floats: nn.Module, layer: nn.Module) -> None:
        self.layers += 1
        self.before += _own_elements(layer) * next(floats.parameters()).itemsize
        self.after += sum(each.nbytes for each in layer.buffers())

    def report(self, skipped: int) -> None:
        line = (
            f"genai_ops: quantized {self.layers} layers, from {in_units(self.before)} to "
            f"{in_units(self.after)}; {skipped} left float (see genai_ops.skipped_layers)"
        )
        say(line)


def say(line: str) -> None:
    if _logger.hasHandlers():
        _logger.info(line)
    elif _logger.isEnabledFor(logging.INFO):  # With no handler, logging shows only warnings.
        print(line, file=sys.stderr)
