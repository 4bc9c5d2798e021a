"""How transformers' float experts hold their weights, and which activation they apply."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.ops.experts import ACTIVATIONS, Activation

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


@dataclass(frozen=True)
class Kind:
    """The flags of transformers' interface for experts. A "stack" is one of their 3-D weights."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False
    is_concatenated: bool = True
    takes_routing: bool = True
    """Llama 4's predate the interface. They take every token, times its weight for that expert."""

    @property
    def stacks(self) -> dict[str, tuple[str, ...]]:
        """Each one's name, and the projections that it holds."""
        first = {"gate_up_proj": PROJECTIONS[:2]} if self.has_gate else {"up_proj": ("up_proj",)}
        return first | {"down_proj": ("down_proj",)}

    @property
    def parameters(self) -> list[str]:
        return [*self.stacks, *(f"{name}_bias" for name in self.stacks if self.has_bias)]

    def split(self, stack: str, tensor: Tensor) -> list[Tensor]:
        """Views of a stack as each projection's [E, N, K], or of its bias as [E, N]."""
        tensor = tensor.mT if self.is_transposed and tensor.dim() == 3 else tensor
        if len(self.stacks[stack]) == 1:
            return [tensor]
        half = tensor.shape[1] // 2
        if self.is_concatenated:
            return [tensor[:, :half], tensor[:, half:]]
        return [tensor[:, ::2], tensor[:, 1::2]]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Undoes `split`. It also joins the results of the gate and `up`."""
        parts = list(parts)
        whole = torch.cat(parts, 1) if self.is_concatenated else torch.stack(parts, 2).flatten(1, 2)
        return whole.mT if self.is_transposed and whole.dim() == 3 else whole

    def activate(self, float_type: Any, owner: Any, *products: Tensor) -> Tensor:
        """As experts of that class would, if there is one, with the settings of `owner`."""
        if float_type is not None and self.has_gate:
            return float_type._apply_gate(owner, self.joined(products))
        y = owner.act_fn(products[0])
        return y * products[1] if self.has_gate else y

    def shape_of(self, stack: str, whole: Sequence[int]) -> tuple[int, int]:
        """N and K of each projection in a stack of that shape."""
        n, k = whole[:0:-1] if self.is_transposed else whole[1:]
        return n // len(self.stacks[stack]), k


def kind_of(module: nn.Module) -> Kind | None:
    """None unless it is experts that `QuantizedExperts` can stand in for."""
    if type(module).__name__ == "Llama4TextExperts":
        kind = Kind(is_transposed=True, takes_routing=False)
    elif hasattr(type(module), "_apply_gate"):
        flags: Any = [getattr(module, name, None) for name in _FLAGS]
        if None in flags:
            return None
        kind = Kind(*flags)
    else:
        return None
    own = {name: each for name, each in module._parameters.items() if each is not None}
    fits = own.keys() == set(kind.parameters) and all(own[name].dim() == 3 for name in kind.stacks)
    return kind if fits and (kind.has_gate or hasattr(module, "act_fn")) else None


def is_fused_experts(module: nn.Module) -> bool:
    return kind_of(module) is not None


def _candidates(owner: nn.Module) -> Iterator[Activation]:
    def numbers(word: str) -> list[float]:
        named = (value for name, value in vars(owner).items() if word in name)
        return [float(each) for each in named if type(each) in (int, float) and 0 < each < math.inf]

    for limit in (None, *numbers("limit")):
        yield from (Activation(name, limit=limit) for name in ACTIVATIONS)
        yield from (Activation("swiglu", alpha, limit) for alpha in numbers("alpha"))


def recognized(owner: nn.Module, activate: Callable[..., Tensor], count: int) -> Activation | None:
    """The kernels' activation that gives the same values as `activate`, of `count` tensors.

    Each model writes its own, so this tries it on a grid of values.
    """
    act_fn = getattr(owner, "act_fn", None)
    if isinstance(act_fn, nn.Module) and act_fn.state_dict():  # What it computes may change.
        return None
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        sizes = torch.logspace(-2, 4, 61, dtype=torch.float32)
        values = torch.cat([sizes, -sizes])
        grid = torch.meshgrid(values, values, indexing="ij")[:count]
        try:
            given = activate(*(each.clone() for each in grid))
        except Exception:  # It needs more than these values.
            return None
        if given.shape != grid[0].shape:
            return None
        slack = 2e-6 * (1 + grid[-1].abs())
        for candidate in _candidates(owner):
            expected = candidate(*grid)
            if ((given - expected).abs() <= slack + 2e-5 * expected.abs()).all():
                return candidate
    return None
