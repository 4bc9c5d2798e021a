"""A mixture-of-experts layer as one call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from genai_ops.nn.expert_weights import ExpertWeights
from genai_ops.ops.checks import refuse_shape
from genai_ops.ops.experts import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Stack, fused
from genai_ops.runtime.arrays import takes_arrays

_CALLER = "fused_moe"


def _operands(name: str, weight: Any, bias: Any) -> Stack:
    if isinstance(weight, ExpertWeights):
        stack = weight._operands()
    elif not isinstance(weight, Tensor):
        raise TypeError(
            f"{_CALLER}: {name} must be a tensor or an ExpertWeights, not {type(weight).__name__}"
        )
    elif weight.dim() != 3:
        refuse_shape(_CALLER, name, weight, "must be [E, N, K]")
    else:
        stack = Stack.of_floats(weight)
    if bias is None:
        return stack
    if not isinstance(bias, Tensor):
        raise TypeError(f"{_CALLER}: {name}_bias must be a tensor, not {type(bias).__name__}")
    if stack.bias is not None:
        raise ValueError(f"{_CALLER}: {name}_bias is given, but {name} has a bias of its own")
    return stack.with_bias(bias)


def _of_a_pair(pair: Sequence[Any], bias: Any) -> list[Stack]:
    biases = (None, None) if bias is None else bias
    if len(pair) != 2 or not isinstance(biases, (tuple, list)) or len(biases) != 2:
        raise ValueError(
            f"{_CALLER}: gate_up is a sequence, so it must be (gate, up), and so must its bias"
        )
    gate, up = _operands("gate", pair[0], biases[0]), _operands("up", pair[1], biases[1])
    if gate[1:] != up[1:]:
        forms = (f"{list(each[1:3])} of {each.recipe}" for each in (gate, up))
        raise ValueError(
            f"{_CALLER}: gate and up must share their size, recipe, activations and device, "
            f"but are {' and '.join(forms)}"
        )
    return [gate, up]


@takes_arrays
def fused_moe(
    x: Tensor,
    gate_up: Tensor | ExpertWeights | Sequence[Tensor | ExpertWeights],
    down: Tensor | ExpertWeights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float | None = None,
    gate_up_bias: Tensor | Sequence[Tensor | None] | None = None,
    down_bias: Tensor | None = None,
    weights_first: bool = False,
    expert_mask: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of `down(activation(gate(x)) * up(x))` over its experts.

    A weight is an `nn.ExpertWeights`, or a plain bf16 tensor. The result has `x`'s dtype.

    Args:
        x: [..., D], in bf16, fp16 or fp32.
        gate_up: [E, 2I, D], with the gate's rows first; or a pair (gate, up) of [E, I, D]; or one
            [E, I, D], for experts with no gate.
        down: [E, D, I].
        topk_ids: [..., top_k], in int32 or int64.
        topk_weights: [..., top_k].
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", or gpt-oss's "swiglu", which is
            `gate * sigmoid(alpha * gate) * (up + 1)`.
        limit: Caps the gate, and clamps `up` on both sides. For "swiglu" the default is 7.
        alpha: For "swiglu". The default is 1.702.
        gate_up_bias: [E, 2I], or a pair if `gate_up` is one.
        down_bias: [E, D].
        weights_first: Each weight multiplies the expert's input and not its result, as in Llama 4.
        expert_mask: One value for each expert that `topk_ids` may name, nonzero for those that run
            here. The weights hold all the experts, or only these, in order.
    """
    if isinstance(gate_up, (tuple, list)):
        first = _of_a_pair(gate_up, gate_up_bias)
    else:
        first = [_operands("gate_up", gate_up, gate_up_bias)]
    last = _operands("down", down, down_bias)
    if not isinstance(activation, str):
        raise TypeError(f"{_CALLER}: activation must be a name, not {type(activation).__name__}")
    if activation == "swiglu":
        limit = SWIGLU_LIMIT if limit is None else limit
    elif alpha is not None:
        raise ValueError(f"{_CALLER}: alpha is given, but only the activation 'swiglu' has one")
    chosen = Activation(activation, SWIGLU_ALPHA if alpha is None else alpha, limit)
    routing = topk_ids, topk_weights
    return fused(_CALLER, x, *routing, first, last, chosen, weights_first, expert_mask)
