"""Llama 4's sparse block, over quantized experts. Importing this imports transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe as DenseMoe


class Llama4TextMoe(DenseMoe):  # Transformers knows the block by this name.
    """Transformers' own runs every expert on every token, and most of those inputs are zeros."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Any]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, chosen = scores.topk(self.top_k)
        if "forward" not in vars(self.experts):
            routed = self.experts(x, chosen, weights, weights_first=True)
        else:  # What wraps sharded experts applies the weights to their results.
            rows = (x[:, None] * weights[..., None]).flatten(0, 1)
            results = self.experts(rows, chosen.view(-1, 1), torch.ones_like(rows[:, :1]))
            routed = results.unflatten(0, chosen.shape).sum(1)
        return self.shared_expert(x) + routed, logits
