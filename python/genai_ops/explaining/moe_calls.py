"""Makes the arguments of `fused_moe`, as meta tensors."""

from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.codes import to_panels
from genai_ops.ops.experts import PLAIN, Activation, Stack, fused
from genai_ops.runtime import core
from genai_ops.weights.recipes import FORMATS, scale_shape, why_unfit

MOE_LAYERS: dict[str, tuple[str, str | None]] = {
    "fused_moe" + f"-{recipe}" * (recipe != "rowwise") + suffix: (recipe, activations)
    for recipe, row in FORMATS.items()
    for suffix, activations in (("", None), ("-a8", "int8"))
    if row.block[0] and (row.bits == 4 or not activations)
} | {f"fused_moe-{PLAIN}": (PLAIN, None)}
"""By the name that `bench` and `explain` take, the recipe and the activations."""


def _stack(op: str, experts: int, n: int, k: int, backend: Any) -> Stack:
    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(experts, *shape, dtype=dtype, device="meta")

    recipe, activations = MOE_LAYERS[op]
    if recipe == PLAIN:
        return Stack.of_floats(empty(n, k, dtype=torch.bfloat16))
    if reason := why_unfit(recipe, k):
        raise ValueError(f"explain: {reason}")
    row = FORMATS[recipe]
    layout = backend.layout_for(row.element, k, row.has_fp8_rows, row.is_mixed)
    shape, dtype = core.packed_form(layout, n, k * row.bits // 8, row.element)
    scale = empty(*scale_shape(recipe, n, k), dtype=row.scale)
    parts = [empty(*shape, dtype=dtype), to_panels(scale) if row.is_mixed else scale]
    return Stack([*parts, *[None] * 6], n, k, recipe, layout, bool(activations))


def layer(op: str, sizes: tuple[int, int, int, int], backend: Any) -> Any:
    """M tokens of width K, on experts whose inner size is N. It takes `top_k`."""
    tokens, inner, width, experts = sizes
    first = [_stack(op, experts, inner, width, backend) for _ in range(2)]
    down, x = _stack(op, experts, width, inner, backend), torch.empty(tokens, width, device="meta")
    x = x.bfloat16()

    def call(top_k: int = min(experts, 8)) -> Tensor:
        if type(top_k) is not int or not 1 <= top_k <= experts:
            raise ValueError(f"explain: top_k is {top_k!r}, but must be from 1 to {experts}")
        chosen, weights = x.new_empty(tokens, top_k, dtype=torch.int32), x.new_empty(tokens, top_k)
        return fused("fused_moe", x, chosen, weights, first, down, Activation("silu"))

    return call
