"""An embedding that shares the codes of a quantized head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genai_ops.nn.linear import QuantizedLinear


class TiedEmbedding(nn.Module):
    """Looks rows up in a `QuantizedHead`'s weight. It has nothing of its own in a state dict."""

    head: QuantizedLinear

    def __init__(self, head: QuantizedLinear, padding_idx: int | None = None) -> None:
        super().__init__()
        vars(self)["head"] = head  # As a child, it would be moved and saved twice.
        self.num_embeddings, self.embedding_dim = head.out_features, head.in_features
        self.padding_idx = padding_idx

    @property
    def weight(self) -> Tensor:
        """A dequantized copy."""
        return self.head.dequantize(self.head.float_dtype or torch.float32)

    def forward(self, input: Tensor) -> Tensor:
        packed = self.head.packed_weight
        scales = F.embedding(input, self.head.weight_scale)  # This refuses an unknown token.
        if packed.dim() == 2:
            codes = packed[input]
        else:  # [tiles along N, tiles along K, rows, depth], as in core/layouts.h.
            codes = packed[input // packed.shape[2], :, input % packed.shape[2]].flatten(-2)
        return (codes[..., : self.embedding_dim] * scales).to(self.head.float_dtype)

    def widened(self) -> nn.Embedding:
        """A float embedding with the same values, which is tied to nothing."""
        return nn.Embedding.from_pretrained(self.weight, freeze=False, padding_idx=self.padding_idx)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
