"""Makes, cuts and joins plain quantized weights. Only `quantize` rounds anything."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.checks import refuse_shape, require_integer, require_tensor
from genai_ops.ops.codes import E8M0_NAN
from genai_ops.weights.checks import check_sizes, check_weight, checked, forms_of
from genai_ops.weights.recipes import (
    INPUT_SCALES,
    STACKED,
    QuantizedWeight,
    check_recipe,
    format_of,
    quantize_weight,
)
from genai_ops.weights.shares import Share


def quantize(weight: Tensor, recipe: str = "rowwise") -> QuantizedWeight:
    """Quantize a float weight [N, K], as `QuantizedLinear.from_float` does."""
    caller = "weights.quantize"
    check_recipe(caller, recipe)
    require_tensor(caller, "weight", weight)
    if weight.dim() != 2:
        refuse_shape(caller, "weight", weight, "must be [N, K]")
    check_weight(caller, "weight", weight.detach())
    check_sizes(caller, recipe, weight.shape[0], weight.shape[1], None)
    return quantize_weight(recipe, weight.detach())


def empty(
    recipe: str,
    out_features: int,
    in_features: int,
    *,
    experts: int | None = None,
    block_size: tuple[int, int] | None = None,
    scale_dtype: torch.dtype | None = None,
    zero_point: bool = False,
    device: torch.device | str | None = None,
) -> QuantizedWeight:
    """A weight whose tensors are there to be filled, one shard at a time.

    Its scales start as NaN, so `from_quantized` refuses it if any was left unfilled.

    Args:
        experts: Gives each tensor one more dimension, of this size, in front.
        block_size: The rows and columns that share a scale, in place of the recipe's own.
        scale_dtype: For `int4`, the checkpoint's float type. The default is bf16.
        zero_point: For `int4`, adds a zero point beside each scale.
    """
    caller = "weights.empty"
    check_recipe(caller, recipe)
    for name, size in (("out_features", out_features), ("in_features", in_features)):
        require_integer(caller, name, size)
    check_sizes(caller, recipe, out_features, in_features, block_size)
    if experts is not None and experts < 1:
        raise ValueError(f"{caller}: experts is {experts}, but must be 1 or more")
    row = format_of(recipe, block_size)
    forms = forms_of(row, out_features, in_features)
    if zero_point and "weight_zero_point" not in forms:
        raise ValueError(f"{caller}: zero_point is set, but the {recipe} recipe has none")
    if scale_dtype not in (None, *(allowed := forms["weight_scale"][1])):
        raise TypeError(f"{caller}: scale_dtype is {scale_dtype}, but must be one of {allowed}")

    def full(key: str, dtype: torch.dtype, value: float) -> Tensor:
        shape = (*[experts] * (experts is not None), *forms[key][0])
        return torch.full(shape, value, dtype=dtype, device=device)  # type: ignore[arg-type]

    scale_dtype = scale_dtype or row.scale
    return QuantizedWeight(
        full("weight", row.element, 0),
        full("weight_scale", scale_dtype, math.nan if scale_dtype.is_floating_point else E8M0_NAN),
        recipe,
        block_size,
        zero_point=full("weight_zero_point", torch.int8, 0) if zero_point else None,
        global_scale=full("weight_global_scale", torch.float32, math.nan)
        if row.tensor_scale
        else None,
    )


def unbind(weight: QuantizedWeight) -> list[QuantizedWeight]:
    """Each expert of a weight [E, N, K], as views."""
    caller = "weights.unbind"
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{caller}: weight must be a QuantizedWeight, not {type(weight).__name__}")
    require_tensor(caller, "weight.codes", weight.codes)
    if weight.codes.dim() != 3:
        refuse_shape(caller, "weight.codes", weight.codes, "must be 3-D, with the experts first")
    count = len(weight.codes)
    for field in STACKED:
        if (stack := getattr(weight, field)) is not None:
            require_tensor(caller, f"weight.{field}", stack)
            if stack.shape[:1] != (count,):
                refuse_shape(caller, f"weight.{field}", stack, f"must start with {count} experts")
    return [weight.of_expert(index) for index in range(count)]


def shard(weight: QuantizedWeight, dim: int, start: int, stop: int) -> QuantizedWeight:
    """The output features (`dim` 0) or input features (`dim` 1) from `start` up to `stop`.

    A cut must fall between the blocks that share a scale. An `int4` weight can also be cut at any
    multiple of 16 input features. The result may share memory with `weight`.
    """
    caller = "weights.shard"
    weight = checked(caller, "weight", weight)
    if dim not in (0, 1):
        raise ValueError(f"{caller}: dim is {dim!r}, but must be 0 or 1")
    require_integer(caller, "start", start)
    require_integer(caller, "stop", stop)
    if not 0 <= start <= stop <= weight.shape[dim]:
        raise ValueError(
            f"{caller}: start and stop are {start} and {stop}, "
            f"but must rise from 0 to at most {weight.shape[dim]}"
        )
    whole = Share.whole(*weight.shape)
    runs = (*whole.runs[:dim], (range(start, stop),), *whole.runs[dim + 1 :])
    return Share(runs, whole.groups).of_a_weight(f"{caller}: weight", weight)


def _differ(tensors: Sequence[Tensor | None]) -> bool:
    first = tensors[0]
    if first is None or any(each is None for each in tensors):
        return any(each is not None for each in tensors)
    return not first.is_meta and not all(first.equal(each) for each in tensors[1:])  # type: ignore[arg-type]


def _require_one_form(caller: str, shards: Sequence[QuantizedWeight]) -> None:
    def form_of(each: QuantizedWeight) -> dict[str, object]:
        return {
            "recipe": each.recipe,
            "in_features": each.shape[1],
            "block_size": each.format.block,
            "dtypes": (each.codes.dtype, each.scale.dtype),
            "device": each.codes.device,
            "input scales": [name for name in INPUT_SCALES if getattr(each, name) is not None],
        }

    first, side = form_of(shards[0]), shards[0].format.block[0]
    for index, each in enumerate(shards):
        for what, own in form_of(each).items():
            if own != first[what]:
                raise ValueError(
                    f"{caller}: shards[{index}] has the {what} {own}, "
                    f"but shards[0] has {first[what]}"
                )
        if side and each.shape[0] % side and index + 1 < len(shards):
            raise ValueError(
                f"{caller}: shards[{index}] has {each.shape[0]} rows, but only the last shard may "
                f"end inside a block of {side}"
            )
    for field in ("global_scale", "order"):
        if _differ([getattr(each, field) for each in shards]):
            raise ValueError(
                f"{caller}: the shards differ in their {field}, and a layer has only one; "
                "make a layer of each"
            )


def concatenate(shards: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Join weights along their output features, as for a fused QKV or gate-and-up projection.

    `tensorwise` shards with different scales give a `rowwise` weight, so no code changes. Of the
    shards' input scales, the result has the largest.
    """
    caller = "weights.concatenate"
    if isinstance(shards, QuantizedWeight) or not isinstance(shards, Sequence) or not shards:
        raise TypeError(f"{caller}: shards must be a list of one QuantizedWeight or more")
    shards = [checked(caller, f"shards[{index}]", each) for index, each in enumerate(shards)]
    _require_one_form(caller, shards)
    first = shards[0]
    joined: dict[str, Any] = {"codes": _joined([each.codes for each in shards])}
    if first.format.block[0]:
        joined["scale"] = _joined([each.scale for each in shards])
    elif _differ([each.scale for each in shards]):
        scales = [each.scale.expand(each.shape[0], 1) for each in shards]
        joined |= {"scale": torch.cat(scales), "recipe": "rowwise"}
    if any(each.zero_point is not None for each in shards):
        zeros = (torch.zeros_like(each.scale, dtype=torch.int8) for each in shards)
        given = zip((each.zero_point for each in shards), zeros, strict=True)
        joined["zero_point"] = torch.cat([none if own is None else own for own, none in given])
    for name in INPUT_SCALES:
        if getattr(first, name) is not None:
            joined[name] = torch.stack([getattr(each, name) for each in shards]).amax(0)
    return first._replace(**joined)


def _joined(tensors: list[Tensor]) -> Tensor:
    """Not every torch release joins FP8."""
    dtype = tensors[0].dtype
    as_given = dtype if dtype.itemsize > 1 else torch.uint8
    return torch.cat([each.view(as_given) for each in tensors]).view(dtype)
