"""A routing op's usual arguments, as meta tensors: M tokens of width K, each with one expert."""

import torch
from torch import Tensor

from genai_ops.ops import routing
from genai_ops.ops.registry import FUNCTIONS

OPS = [name for name in FUNCTIONS if hasattr(routing, name)]


def usual_arguments(op: str, tokens: int, width: int, experts: int) -> dict[str, Tensor]:
    def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    rows = ("x", "tokens", "in_tokens", "out_tokens", "Data", "Src", "Dst")
    indices = ("token_indices", "expert_indices", "Index")
    known = {name: empty(tokens, width) for name in rows}
    known |= {name: empty(tokens, dtype=torch.int32) for name in indices}
    known |= {name: empty(tokens, experts) for name in ("scores", "routing_scores")}
    known["token_counts"] = empty(1, experts, dtype=torch.int32)
    if op == "scatter_add_padded_tokens":
        known |= {"in_tokens": known["in_tokens"][None], "token_counts": known["token_counts"][0]}
    return known
