"""PEFT's LoRA layer, over a `QuantizedLinear`. Importing this imports PEFT."""

import warnings
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import nn
from transformers.pytorch_utils import Conv1D

from genai_ops.checkpoints.models import refuse_to_merge
from genai_ops.nn import QuantizedExperts, QuantizedLinear, TiedEmbedding
from genai_ops.nn.convert import is_sharded

# The others read the base's weight, or rewrite it.
_INITS = (True, False, "gaussian", "orthogonal", "eva")


class LoraLinear(Linear):  # type: ignore[misc]
    def __init__(self, base_layer: Any, *args: Any, **options: Any) -> None:
        if is_sharded(base_layer):
            raise ValueError("LoRA: a quantized layer that is sharded takes no adapter")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")
            super().__init__(base_layer, *args, **options)

    def update_layer(self, *args: Any, config: Any, **options: Any) -> None:
        if config.init_lora_weights not in _INITS:
            raise ValueError(
                f"LoRA: init_lora_weights is {config.init_lora_weights!r}, "
                f"but over a quantized layer it must be one of {_INITS}"
            )
        variant = self.resolve_lora_variant(config=config)
        if variant is not None and not config.alora_invocation_tokens:
            raise ValueError(f"LoRA: {type(variant).__name__} does not run over a quantized layer")
        super().update_layer(*args, config=config, **options)

    def _get_base_layer_device_and_dtype(self, base_layer: Any) -> tuple[Any, Any]:
        """For the adapter, which would otherwise be cast to FP8."""
        return base_layer.packed_weight.device, base_layer.float_dtype or torch.float32

    merge = refuse_to_merge


def widened(module: nn.Module) -> nn.Module:
    """With a float layer for each quantized one, so that `modules_to_save` can train them."""
    if isinstance(module, QuantizedExperts):
        raise ValueError("modules_to_save takes in quantized experts; put 'experts' in skip")
    if isinstance(module, TiedEmbedding):
        return module.widened()
    if not isinstance(module, QuantizedLinear):
        for name, child in module.named_children():
            setattr(module, name, widened(child))
        return module
    weight = module.dequantize(module.float_dtype or torch.float32)
    with torch.device("meta"):
        layer = Conv1D(*weight.shape) if module.was_transposed else nn.Linear(*weight.T.shape)
    layer.weight = nn.Parameter(weight.T.contiguous() if module.was_transposed else weight)
    layer.bias = module.bias  # type: ignore[assignment]
    return layer
