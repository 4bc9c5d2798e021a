"""The ops behind a block that `accelerate` has fused. They run on the CPU, and have no gradient.

Each takes its weights in three lists. For each weight in turn, `parts` has the eight of a `Stack`
without the dimension of the experts, `sizes` has N, K and whether a 4-bit weight is multiplied in
integers, and `forms` has the recipe and the layout.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from genai_ops.ops.registry import op


def _heads(a: Any) -> tuple[Tensor, ...]:
    batch, length, _ = a.hidden_states.shape
    return tuple(
        a.hidden_states.new_empty((batch, n // a.head_size, length, a.head_size))
        for n in a.sizes[::3]
    )


@op(_heads, buffers=["norm", "parts", "q_norm", "k_norm"])
def _attention_inputs(
    hidden_states: Tensor,
    norm: Tensor | None,
    epsilon: float,
    parts: Sequence[Tensor | None],
    sizes: Sequence[int],
    forms: Sequence[str],
    head_size: int,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    head_epsilon: float,
    cos: Tensor,
    sin: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values of [batch, length, K], each [batch, heads, length, head_size].

    The norms are RMS norms' weights. `cos` and `sin` are [batch or 1, length, head_size].
    """


@op(lambda a: a.hidden_states.new_empty(a.hidden_states.shape), buffers=["norm", "parts"])
def _block_output(
    hidden_states: Tensor,
    attended: Tensor | None,
    norm: Tensor | None,
    epsilon: float,
    parts: Sequence[Tensor | None],
    sizes: Sequence[int],
    forms: Sequence[str],
    activation: str,
) -> Tensor:
    """Adds the first weight's projection of `attended`, and then a gated MLP of the sum's norm.

    With no `attended`, the first term and its weight are left out. With no `norm`, the second is.
    """
