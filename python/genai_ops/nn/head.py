"""A language model's output head in INT8."""

from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.nn.convert import check_layer, standing_in
from genai_ops.nn.embedding import TiedEmbedding
from genai_ops.nn.floats import has_hooks, is_plain
from genai_ops.nn.linear import QuantizedLinear
from genai_ops.nn.readers import weight_readers
from genai_ops.weights.recipes import quantize_weight

RECIPE = "int8"
_ROWS_AT_ONCE = 256  # Their logits are held twice in fp32.


class QuantizedHead(QuantizedLinear):
    """An INT8 layer whose input keeps about 16 bits.

    A model's last hidden state has a few features far larger than the rest, so in INT8 alone it
    would cost more perplexity than the weight does. Each row is therefore multiplied twice: as it
    rounds to INT8, and what that leaves over. The weight is read once for both.
    """

    _recipes = (RECIPE,)

    def forward(self, input: Tensor) -> Tensor:
        x = self._rows_of(input)
        if torch.compiler.is_compiling() or len(x) <= _ROWS_AT_ONCE:
            y = self._in_two_terms(x)
        else:
            y = torch.cat([self._in_two_terms(each) for each in x.split(_ROWS_AT_ONCE)])
        return y.view(*input.shape[:-1], self.out_features)

    def _in_two_terms(self, x: Tensor) -> Tensor:
        rows = x.float()
        codes, scale = self._quantize(rows.detach())
        rounded = codes * scale
        both = self._product(torch.stack([rounded, rows - rounded]), None)
        y = both[0] + both[1]
        return (y if self.bias is None else y + self.bias).to(x.dtype)


def replace_head(caller: str, model: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "get_output_embeddings"):
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}, but must be a transformers model"
        )
    floats = model.get_output_embeddings()  # type: ignore[operator]
    if isinstance(floats, QuantizedHead):
        return
    if floats is None:
        raise ValueError(f"{caller}: model is a {type(model).__name__}, which has no output head")
    modules = list(model.named_modules(remove_duplicate=False))
    names = [name for name, each in modules if each is floats]
    if not isinstance(floats, nn.Linear) or not is_plain(floats):
        raise TypeError(
            f"{caller}: {names[0]} is a {type(floats).__name__}, but must be a plain float layer"
        )
    check_layer(caller, names[0], floats)
    readers = weight_readers(model)
    if floats in readers:
        raise ValueError(f"{caller}: the weight of {names[0]} is read by {readers[floats]}")
    weight = quantize_weight(RECIPE, floats.weight.detach())
    head = standing_in(QuantizedHead._holding(weight, None), floats, floats.bias)
    for name, each in modules:
        if each is floats:
            model.set_submodule(name, head)
        elif _only_looks_up(each, floats.weight) and each not in readers:
            model.set_submodule(name, TiedEmbedding(head, each.padding_idx).train(each.training))


def _only_looks_up(module: Any, weight: Tensor) -> bool:
    return (
        type(module) is nn.Embedding
        and module.weight is weight
        and module.max_norm is None
        and not has_hooks(module)
    )
