"""The ops behind `fused_moe` and the quantized experts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from genai_ops.ops.checks import refuse_shape
from genai_ops.ops.codes import block_values, from_panels
from genai_ops.ops.linear import _unpack_weight, dequantized
from genai_ops.ops.registry import op
from genai_ops.runtime import core

PLAIN = "bf16"
"""The recipe of a weight that is not quantized."""
SWIGLU_ALPHA, SWIGLU_LIMIT = core.SWIGLU_ALPHA, core.SWIGLU_LIMIT
_BIAS = 7


class Stack(NamedTuple):
    """One weight of every expert, as the ops take it."""

    parts: Sequence[Tensor | None]
    """The packed weight, its scales, zero points, factors, input orders, input scales, input cap
    and bias. core/moe/projection.cpp has their shapes."""
    out_features: int
    in_features: int
    recipe: str = PLAIN
    layout: str = ""
    in_int8: bool = False

    @classmethod
    def of_floats(cls, weight: Tensor) -> "Stack":
        return cls([weight, *[None] * _BIAS], weight.shape[1], weight.shape[2])

    @property
    def bias(self) -> Tensor | None:
        return self.parts[_BIAS]

    def with_bias(self, bias: Tensor) -> "Stack":
        return self._replace(parts=[*self.parts[:_BIAS], bias])


class Activation(NamedTuple):
    """In torch, what core/activation.h computes."""

    name: str
    alpha: float = SWIGLU_ALPHA
    limit: float | None = None

    def __call__(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if self.limit is not None:
            gate = gate.clamp(max=self.limit)
            up = None if up is None else up.clamp(-self.limit, self.limit)
        if self.name == "swiglu":
            y, up = gate * torch.sigmoid(self.alpha * gate), None if up is None else up + 1
        else:
            y = ACTIVATIONS[self.name](gate)
        return y if up is None else y * up


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
"""All but swiglu."""


def _widened(parts: Sequence[Any], expert: int, n: int, k: int, recipe: str, layout: str) -> Tensor:
    """One expert's [N, K]."""
    weight, scale, zero_point, factor, order = (
        None if each is None else each[expert] for each in parts[:5]
    )
    assert weight is not None
    if recipe == PLAIN:
        return weight
    assert scale is not None
    row = core.FORMATS[recipe]
    codes = _unpack_weight(weight, layout, n, k * row["bits"] // 8)
    if not row["is_mixed"]:
        return dequantized(codes, scale, row["block"], torch.float32)
    zero_point = None if zero_point is None else from_panels(zero_point, n)
    scale = from_panels(scale, n, row["scale"])
    values = block_values(codes, row["element_name"], scale, zero_point)
    values = values if factor is None else values.mul_(factor)
    return values if order is None else values.index_select(1, order.argsort())


@op(lambda a: a.gradient.new_empty(a.gradient.shape[0], a.in_features), in_python=True)
def _expert_input_gradient(
    gradient: Tensor,
    topk_ids: Tensor,
    parts: Sequence[Tensor | None],
    in_features: int,
    recipe: str,
    layout: str,
) -> Tensor:
    """Rounding the input counts as the identity. It widens one expert at a time."""
    result, weight = gradient.new_zeros(len(gradient), in_features), parts[0]
    assert weight is not None
    for expert in topk_ids.unique().tolist():
        if 0 <= expert < len(weight):
            rows = topk_ids[:, 0] == expert
            floats = _widened(parts, expert, gradient.shape[1], in_features, recipe, layout)
            result[rows] = gradient[rows] @ floats.to(gradient.dtype)
    return result


def _bias_gradient(a: Any, gradient: Tensor) -> Tensor:
    count = a.parts[0].shape[0]
    sums = gradient.new_zeros(count + 1, a.out_features, dtype=torch.float32)
    return sums.index_add(0, a.topk_ids[:, 0].clamp(0, count), gradient.float())[:count]


def _result(a: Any) -> Tensor:
    return a.x.new_empty((*a.x.shape[:-1], a.out_features))


@op(
    _result,
    gradients={
        "x": lambda a, gradient: _expert_input_gradient(
            gradient, a.topk_ids, a.parts, a.in_features, a.recipe, a.layout
        ),
        f"parts[{_BIAS}]": _bias_gradient,
    },
    buffers=["parts"],
    caller=lambda a: a.caller,
)
def _expert_linear(
    x: Tensor,
    topk_ids: Tensor,
    parts: Sequence[Tensor | None],
    out_features: int,
    in_features: int,
    recipe: str,
    layout: str,
    in_int8: bool,
    caller: str,
) -> Tensor:
    """Multiplies each row of [M, K] by the expert of [M, 1]. The index E gives zeros."""


def _product(caller: str, stack: Stack, x: Tensor, experts: Tensor) -> Tensor:
    """An input that a fixed scale or a cap clips gets no gradient."""
    fixed, limit = stack.parts[5:_BIAS]
    if fixed is not None:
        codes = core.FORMATS[stack.recipe]["activations"]
        largest = (torch.finfo if codes.is_floating_point else torch.iinfo)(codes).max
        limit = fixed.reshape(-1)[experts.clamp(0, fixed.numel() - 1)] * largest
    if limit is not None:
        x = x.where(x.abs() <= limit, x.detach())
    return _expert_linear(x, experts, *stack, caller)


def in_steps(
    caller: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    first: Sequence[Stack],
    down: Stack,
    activate: Callable[..., Tensor],
    weights_first: bool = False,
    afterwards: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """The layer as a call for each projection, so that any torch code can run between them.

    `activate` takes the results of `first`. `afterwards` takes those of `down`, and their experts.
    """
    if not x.dim() or experts.dim() != x.dim() or experts.shape[:-1] != x.shape[:-1]:
        refuse_shape(caller, "topk_ids", experts, f"x {list(x.shape)} needs top_k for each token")
    if weights.shape != experts.shape:
        refuse_shape(caller, "topk_weights", weights, f"must match topk_ids {list(experts.shape)}")
    rows = x[..., None, :].expand(*experts.shape, x.shape[-1])
    if weights_first:
        rows = (rows * weights[..., None].float()).to(x.dtype)
    rows, indices = rows.flatten(0, -2), experts.reshape(-1, 1)
    rows = rows.float() if x.dtype == torch.float16 else rows  # A gated product could overflow.
    inner = activate(*[_product(caller, each, rows, indices) for each in first])
    y = _product(caller, down, inner, indices)
    if afterwards is not None:
        count = down.parts[0].shape[0]  # type: ignore[union-attr]
        y = afterwards(y, indices[:, 0].clamp(0, count - 1)).where(indices < count, 0)
    y = y.unflatten(0, experts.shape).float()
    return (y if weights_first else y * weights[..., None]).sum(-2).to(x.dtype)


def _fused_in_steps(a: Any) -> Tensor:
    experts, count = a.topk_ids, a.down[0].shape[0]
    if (mask := a.expert_mask) is not None:
        is_local = mask != 0
        own = is_local.cumsum(0) - 1 if len(mask) != count else torch.arange(count).to(mask.device)
        experts = own.where(is_local, count)[experts]
    form = a.in_features, a.up_recipe, a.up_layout, a.up_in_int8
    first = [Stack(parts, a.up_rows, *form) for parts in (a.gate, a.up) if parts]
    down = Stack(a.down, a.out_features, a.inner, a.down_recipe, a.down_layout, a.down_in_int8)
    activation, halves = Activation(a.activation, a.alpha, a.limit), 1 + (a.up_rows != a.inner)

    def activate(*products: Tensor) -> Tensor:
        return activation(*(half for each in products for half in each.chunk(halves, -1)))

    return in_steps(a.caller, a.x, experts, a.topk_weights, first, down, activate, a.weights_first)


@op(_result, recomputed=_fused_in_steps, buffers=["gate", "up", "down"], caller=lambda a: a.caller)
def _fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_mask: Tensor | None,
    gate: Sequence[Tensor | None],
    up: Sequence[Tensor | None],
    down: Sequence[Tensor | None],
    in_features: int,
    up_rows: int,
    inner: int,
    out_features: int,
    up_recipe: str,
    up_layout: str,
    up_in_int8: bool,
    down_recipe: str,
    down_layout: str,
    down_in_int8: bool,
    activation: str,
    alpha: float,
    limit: float | None,
    weights_first: bool,
    has_idle_index: bool,
    caller: str,
) -> Tensor:
    """`fused_moe`, on the parts of three `Stack`s.

    `gate` is empty if there is none, or if `up` holds its rows too. With `has_idle_index`, the
    index E stands for no expert.
    """


def fused(
    caller: str,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    first: Sequence[Stack],
    down: Stack,
    activation: Activation,
    weights_first: bool = False,
    mask: Tensor | None = None,
    has_idle_index: bool = False,
) -> Tensor:
    """`first` is the gate and `up`, which have one form, or `up` alone."""
    up = first[-1]
    return _fused_moe(
        x,
        experts,
        weights,
        mask,
        first[0].parts if len(first) > 1 else [],
        up.parts,
        down.parts,
        up.in_features,
        up.out_features,
        down.in_features,
        down.out_features,
        up.recipe,
        up.layout,
        up.in_int8,
        down.recipe,
        down.layout,
        down.in_int8,
        activation.name,
        activation.alpha,
        activation.limit,
        weights_first,
        has_idle_index,
        caller,
    )
