"""Loads a model's state dict whose layers were chosen as the first release chose them.

That quantized every `nn.Linear` outside `skip`, routers too, and no `Conv1D` or subclass.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from genai_ops.ops.fakes import count_blocks
from genai_ops.ops.linear import dequantized
from genai_ops.runtime.dtypes import FLOAT_DTYPES
from genai_ops.weights.recipes import BLOCK, quantize_weight


def accept_codes(layer: nn.Module, is_tied: bool) -> None:
    """For a layer that stays float."""
    if type(layer) is nn.Linear and not layer._load_state_dict_pre_hooks:
        layer.register_load_state_dict_pre_hook(partial(_widen, is_tied))


def accept_floats(layer: nn.Module) -> None:
    """For a quantized layer that replaced a `Conv1D` or a subclass."""
    layer.register_load_state_dict_pre_hook(_quantize)


def _widen(is_tied: bool, layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    codes, scale = state.get(prefix + "weight"), state.get(prefix + "weight_scale")
    if not isinstance(codes, Tensor) or not isinstance(scale, Tensor) or codes.itemsize != 1:
        return
    if not scale.is_floating_point():  # MXFP8's exponents, which that release did not have.
        return
    n, k = layer.weight.shape
    blocks: dict[Any, tuple[int, int]]
    blocks = {count_blocks(block, n, k): block for block in (BLOCK, (1, 0), (0, 0))}
    if codes.shape == (n, k) and (block := blocks.get(tuple(scale.shape))):
        weight = dequantized(codes, scale, block, layer.weight.dtype)
        # The module that shares a tied weight has its unrounded values.
        state[prefix + "weight"] = layer.weight if is_tied else weight
        del state[prefix + "weight_scale"]


def _quantize(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    weight = state.get(prefix + "weight")
    is_float = isinstance(weight, Tensor) and weight.dtype in FLOAT_DTYPES and weight.dim() == 2
    if is_float and prefix + "weight_scale" not in state:
        matrix: Any = weight.T if layer.was_transposed else weight  # type: ignore[union-attr]
        if matrix.shape == (layer.out_features, layer.in_features):
            new = quantize_weight(layer.recipe, matrix.detach().contiguous())
            state.update({prefix + name: part for name, part in new.parts.items()})
