"""The ops that give `Fp8Experts` its gradient. A weight is [experts, N, K]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from genai_ops.ops.linear import dequantized
from genai_ops.ops.registry import op


@op(lambda a: a.gradient.new_empty(a.gradient.shape[0], a.weight.shape[2]), in_python=True)
def _grouped_input_gradient(
    gradient: Tensor, weight: Tensor, weight_scale: Tensor, sizes: Tensor, block: Sequence[int]
) -> Tensor:
    """Widens one expert at a time. Rows past the last group get zeros."""
    result, start = gradient.new_zeros(len(gradient), weight.shape[2]), 0
    for codes, scale, size in zip(weight, weight_scale, sizes.tolist(), strict=True):
        if size:
            floats = dequantized(codes, scale, (block[0], block[1]), gradient.dtype)
            result[start : start + size] = gradient[start : start + size] @ floats
        start += size
    return result


@op(
    lambda a: torch.empty_like(a.result),
    in_python=True,
    gradients={
        "input": lambda a, gradient: _grouped_input_gradient(
            gradient, a.weight, a.weight_scale, a.sizes, a.block
        ),
        "result": lambda _, gradient: gradient,
    },
    caller=lambda _: "Fp8Experts",
)
def _with_grouped_gradient(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    sizes: Tensor,
    block: Sequence[int],
) -> Tensor:
    """Gives the input's gradient to a result that came from a detached input."""
    return result.clone()
