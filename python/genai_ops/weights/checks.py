"""Checks of the weights that callers bring: floats to quantize, or codes with their scales."""

import math
from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.checks import refuse_shape, require_same_device, require_tensor
from genai_ops.ops.codes import scale_values
from genai_ops.ops.fakes import count_blocks
from genai_ops.ops.storage_types import E8M0, FP4_PAIRS
from genai_ops.runtime import core
from genai_ops.runtime.dtypes import FLOAT_DTYPES, FP8_DTYPES
from genai_ops.runtime.tensors import require_dense
from genai_ops.weights.recipes import (
    FORMATS,
    INPUT_SCALES,
    PARTS,
    Block,
    Format,
    QuantizedWeight,
    check_recipe,
    format_of,
    why_unfit,
)

Form = tuple[tuple[int, ...], tuple[torch.dtype, ...]]
"""A tensor's shape, and the dtypes that it may have."""


def require_float(caller: str, name: str, x: Tensor) -> None:
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{caller}: {name} has dtype {x.dtype}, but must be one of {FLOAT_DTYPES}")


def check_weight(caller: str, name: str, weight: Tensor) -> None:
    require_dense(caller, name, weight)
    if hasattr(weight, "__tensor_flatten__"):  # As torchao's, or a DTensor.
        raise TypeError(
            f"{caller}: {name} is a {type(weight).__name__}, which is quantized or sharded "
            "already; start from the float model"
        )
    require_float(caller, name, weight)
    if not weight.is_meta and weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{caller}: {name} holds NaN or infinity, so it has no scale")


def check_sizes(caller: str, recipe: str, n: int, k: int, block_size: Block | None) -> None:
    is_mixed = FORMATS[recipe].is_mixed
    unit = core.MIXED_BLOCK_UNIT if is_mixed else core.BLOCK_DEPTH_UNIT
    for name, size in (("in_features", k), ("out_features", n)):
        if size < 0:
            raise ValueError(f"{caller}: {name} is {size}, but must not be negative")
    if block_size is not None:
        if len(block_size) != 2 or min(block_size) < 1 or block_size[1] % unit:
            raise ValueError(
                f"{caller}: block_size is {block_size}, but must be a block's N and K, "
                f"with K a multiple of {unit}"
            )
        if is_mixed and block_size[0] != 1:
            raise ValueError(f"{caller}: block_size is {block_size}, but a {recipe} block's N is 1")
    if reason := why_unfit(recipe, k, block_size):
        raise ValueError(f"{caller}: {reason}")


def forms_of(row: Format, n: int, k: int) -> dict[str, Form]:
    """The tensors that a weight may have, by their keys in a state dict."""
    blocks = (n, k // row.block[1]) if row.is_mixed else count_blocks(row.block, n, k)
    takes_floats = row.is_integer or not row.is_mixed
    forms: dict[str, Form] = {
        "weight": ((n, k * row.bits // 8), FP8_DTYPES if row.is_fp8 else (row.element,)),
        "weight_scale": (blocks, FLOAT_DTYPES if takes_floats else (row.scale,)),
    }
    if row.tensor_scale:
        forms["weight_global_scale"] = (1,), (torch.float32,)
    if not row.is_mixed:
        forms |= dict.fromkeys(INPUT_SCALES, ((1,), FLOAT_DTYPES))
    elif row.is_integer:
        forms["weight_zero_point"] = blocks, (torch.int8,)
        forms["input_order"] = (k,), (torch.int32,)
    return forms


def check_values(label: str, key: str, value: Tensor) -> None:
    """`label` is what errors call the tensor."""
    if key == "weight_zero_point" and ((value < -8) | (value > 7)).any():
        raise ValueError(f"{label} has values outside -8 to 7")
    for each in value.flatten() if key == "weight_global_scale" else ():
        if not 0 < each.reciprocal().item() < math.inf:
            raise ValueError(f"{label} is {each.item()}, but must be positive and finite")
    if key == "input_order":
        indices = torch.arange(value.shape[-1], dtype=value.dtype, device=value.device)
        if (value.sort().values != indices).any():
            raise ValueError(f"{label} must hold each input feature's index once")


def _check_scale(label: str, key: str, value: Tensor) -> None:
    if key == "weight_scale" and not scale_values(value).isfinite().all():
        raise ValueError(f"{label} holds NaN or infinity; has every shard been loaded?")
    if key in INPUT_SCALES and not ((value > 0) & value.isfinite()).all():
        raise ValueError(f"{label} is {value.item()}, but must be positive and finite")


def _block_size(caller: str, name: str, weight: QuantizedWeight) -> Block | None:
    """A 4-bit or MX weight's scales show theirs."""
    row, k = FORMATS[weight.recipe], weight.shape[1]
    if weight.block_size is not None or not row.is_mixed or not k:
        return None if weight.block_size is None else tuple(weight.block_size)  # type: ignore[return-value]
    blocks = weight.scale.shape[-1] if weight.scale.dim() else 0
    if not blocks or k % (blocks * core.MIXED_BLOCK_UNIT):
        wanted = f"its last size must cut K, {k}, into multiples of {core.MIXED_BLOCK_UNIT}"
        refuse_shape(caller, f"{name}.scale", weight.scale, wanted)
    return 1, k // blocks


def checked(caller: str, name: str, weight: QuantizedWeight) -> QuantizedWeight:
    """The same weight [N, K], with each tensor in the one shape and dtype that layers take."""
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{caller}: {name} must be a QuantizedWeight, not {type(weight).__name__}")
    check_recipe(caller, weight.recipe)
    for field in ("codes", "scale"):
        require_tensor(caller, f"{name}.{field}", getattr(weight, field))
    if weight.codes.dim() != 2:
        refuse_shape(caller, f"{name}.codes", weight.codes, "must be 2-D")
    (n, k), block_size = weight.shape, _block_size(caller, name, weight)
    check_sizes(caller, weight.recipe, n, k, block_size)
    row = format_of(weight.recipe, block_size)
    forms, fields = forms_of(row, n, k), dict[str, Any](block_size=block_size)
    for key, field in (PARTS | {each: each for each in INPUT_SCALES}).items():
        label, value = f"{name}.{field}", getattr(weight, field)
        if value is None and key == "weight_global_scale" and row.tensor_scale:
            raise ValueError(f"{caller}: {label} is None, but the {weight.recipe} recipe needs one")
        if value is None:
            continue
        if key not in forms:
            raise ValueError(f"{caller}: {label} is set, but the {weight.recipe} recipe has none")
        require_tensor(caller, label, value)
        value = value.detach()
        value = value.view(torch.uint8) if value.dtype in (E8M0, FP4_PAIRS) else value
        shape, dtypes = forms[key]
        require_tensor(caller, label, value, dtypes)
        if [size for size in value.shape if size != 1] != [size for size in shape if size != 1]:
            refuse_shape(caller, label, value, f"{weight.recipe} [{n}, {k}] needs {list(shape)}")
        require_same_device(caller, **{f"{name}.codes": weight.codes, label: value})
        value = value.reshape(shape)
        if not value.is_meta:
            check_values(f"{caller}: {label}", key, value)
            _check_scale(f"{caller}: {label}", key, value)
        fields[field] = value if row.is_mixed or key == "weight" else value.float()
    return weight._replace(**fields)
