"""How far a quantized language model's predictions are from a float one's, and where."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.nn import QuantizedExperts, QuantizedLinear

_WINDOWS_FOR_LAYERS = 4  # Their errors settle quickly, and cost a third of the time.


@dataclass
class Quality:
    tokens: int
    """How many were predicted."""
    perplexity: float
    reference_perplexity: float = math.nan
    divergence: float = math.nan
    """KL(reference ‖ model), in nats for each token."""
    agreement: float = math.nan
    """The share of tokens for which both have the same best guess."""
    layer_errors: dict[str, float] = field(default_factory=dict)
    """Each quantized layer's relative error on the reference's own inputs, the worst first."""


@torch.inference_mode()
def measure(
    model: Any, reference: Any, windows: list[Tensor], on_window: Callable[[], None]
) -> Quality:
    """With no `reference`, only the perplexity."""
    sums, squares = defaultdict[str, float](float), defaultdict[str, Tensor](lambda: torch.zeros(2))

    def compare(name: str, _: nn.Module, args: Any, kwargs: Any, expected: Tensor) -> None:
        actual = model.get_submodule(name)(*args, *kwargs.values())
        pair = actual.float() - expected.float(), expected.float()
        squares[name] += torch.stack([each.square().sum() for each in pair]).cpu()

    with ExitStack() as hooks:
        for name, floats in _counterparts(model, reference).items():
            hook = partial(compare, name)
            hooks.enter_context(floats.register_forward_hook(hook, with_kwargs=True))
        for done, window in enumerate(windows):
            if done == _WINDOWS_FOR_LAYERS:
                hooks.close()
            ids = window.to(model.device)
            ours, following = _log_probabilities(model, ids), ids[0, 1:, None]
            sums["loss"] -= ours.gather(1, following).sum().item()
            if reference is not None:
                theirs = _log_probabilities(reference, ids)
                sums["reference"] -= theirs.gather(1, following).sum().item()
                terms = theirs.exp() * (theirs - ours)
                sums["divergence"] += terms.where(theirs > -math.inf, 0).sum().item()
                sums["agreement"] += (ours.argmax(1) == theirs.argmax(1)).sum().item()
            on_window()
    tokens = sum(window.numel() - 1 for window in windows)
    means = {name: total / tokens for name, total in sums.items()}
    if reference is None:
        return Quality(tokens, _exp(means["loss"]))
    errors = {name: float(each[0] / each[1]) ** 0.5 for name, each in squares.items() if each[1]}
    worst_first = dict(sorted(errors.items(), key=lambda each: -each[1]))
    perplexities = _exp(means["loss"]), _exp(means["reference"])
    return Quality(tokens, *perplexities, means["divergence"], means["agreement"], worst_first)


def _exp(loss: float) -> float:
    return torch.tensor(loss, dtype=torch.float64).exp().item()  # math.exp would overflow.


def _log_probabilities(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)


def _counterparts(model: nn.Module, reference: nn.Module | None) -> dict[str, nn.Module]:
    """None, unless the two models have the same layers in the same shapes."""
    if reference is None or type(model) is not type(reference):
        return {}
    if model.num_parameters() != reference.num_parameters():  # type: ignore[operator]
        return {}
    theirs = dict(reference.named_modules())
    return {
        name: theirs[name]
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLinear | QuantizedExperts) and name in theirs
    }
