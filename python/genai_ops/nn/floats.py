"""The kinds of float module that a quantized layer can stand in for."""

import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

_OF_ANY_LAYER = ("forward", "reset_parameters", "extra_repr")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it does more than run its class's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def matrix_of(layer: Any) -> Tensor:
    """Its weight, as [N, K]."""
    return layer.weight.detach().T if is_conv1d(layer) else layer.weight.detach()


def is_plain(layer: nn.Module) -> bool:
    """Whether a linear layer does nothing besides x Wᵀ + b."""
    if type(layer) is nn.Linear or is_conv1d(layer):
        return True
    kinds = type(layer).__mro__
    added = [
        name
        for kind in kinds[: kinds.index(nn.Linear)]
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType | property)
        and not name.startswith("__")
        and name not in _OF_ANY_LAYER
    ]
    if added or layer._modules or layer._buffers or layer._parameters.keys() != {"weight", "bias"}:
        return False
    forward = type(layer).forward
    return forward is nn.Linear.forward or (
        len(inspect.signature(forward).parameters) == 2
        and all(_multiplies(layer, mode, size) for mode in (False, True) for size in (-40, 0, 40))
    )


def _multiplies(layer: Any, training: bool, exponent: int) -> bool:
    """Runs its `forward` on a small weight, with numbers that no sum rounds."""
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        x, weight, offsets = (
            torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
            for seed, shape in enumerate([(2, 3, 8), (5, 8), (5,)])
        )
        x, bias = x * 2.0**exponent, None if layer.bias is None else offsets * 2.0**exponent
        twin = object.__new__(type(layer))
        own = {"_parameters": {"weight": weight, "bias": bias}, "training": training}
        vars(twin).update(vars(layer) | own | {"in_features": 8, "out_features": 5})
        try:
            y = type(layer).forward(twin, x)
            return y.dtype == x.dtype and torch.equal(y, nn.functional.linear(x, weight, bias))
        except Exception:  # It needs more than a weight and a bias.
            return False
