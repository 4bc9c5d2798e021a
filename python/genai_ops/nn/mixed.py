"""How a layer holds and loads a 4-bit or MX weight, which has more parts than codes and scales."""

from typing import Any

from torch import Tensor, nn

from genai_ops.ops.codes import from_panels, to_panels
from genai_ops.runtime import loading
from genai_ops.weights.checks import check_values, forms_of
from genai_ops.weights.recipes import PARTS, QuantizedWeight

BUFFERS = ("packed_scale", "packed_zero_point", "global_scale", "factor", "order")
"""None is in a state dict, which has the plain forms under the names of `PARTS`."""


def buffers_of(weight: QuantizedWeight) -> dict[str, Tensor | None]:
    zero_point, global_scale = weight.zero_point, weight.global_scale
    buffers = (
        to_panels(weight.scale),
        None if zero_point is None else to_panels(zero_point),
        None if global_scale is None else global_scale.clone(),
        None if global_scale is None else global_scale.reciprocal(),
        None if weight.order is None else weight.order.clone(),
    )
    return dict(zip(BUFFERS, buffers, strict=True))


def plain_parts(layer: Any, expert: Any = ...) -> dict[str, Any]:
    """Copies, as fields of a `QuantizedWeight`."""
    n, zero_point = layer.out_features, layer.packed_zero_point
    return {
        "scale": from_panels(layer.packed_scale[expert], n, layer._format.scale),
        "zero_point": None if zero_point is None else from_panels(zero_point[expert], n),
        "global_scale": None if layer.global_scale is None else layer.global_scale[expert].clone(),
        "order": None if layer.order is None else layer.order[expert].clone(),
    }


def keys_of(layer: Any) -> list[str]:
    """Those of the weight in its state dict."""
    held = layer.packed_weight, layer.packed_scale, layer.packed_zero_point, layer.global_scale
    return [key for key, each in zip(PARTS, (*held, layer.order), strict=True) if each is not None]


def checked(layer: Any, state: dict[str, Any], prefix: str, assign: bool) -> dict[str, Tensor]:
    """The weight's tensors in a state dict: all or none. It may bring zero points and an order."""
    row, n, k = layer._format, layer.out_features, layer.in_features
    forms = forms_of(row, n, k)
    needed = keys_of(layer)
    given = {name: state[prefix + name] for name in forms if prefix + name in state}
    if isinstance(codes := given.get("weight"), Tensor) and codes.dtype != row.element:
        raise TypeError(
            f"{prefix}weight has dtype {codes.dtype}, but the {layer.recipe} recipe needs "
            f"{row.element}; load float weights before quantizing"
        )
    if given and (missing := [name for name in needed if name not in given]):
        raise ValueError(f"{prefix}{missing[0]} is missing; {next(iter(given))} loads only with it")
    if not assign:
        loading.require_own_memory("", layer, prefix)
    for name, value in given.items():
        shape, dtypes = forms[name]
        loading.check_tensor(
            prefix + name, value, (*layer._stack, *shape), layer.packed_weight, assign
        )
        if value.dtype not in dtypes:
            raise TypeError(
                f"{prefix}{name} has dtype {value.dtype}, but the {layer.recipe} recipe needs "
                + " or ".join(map(str, dtypes))
            )
        if not value.is_meta:
            check_values(prefix + name, name, value)
    return given


def overwrite(layer: nn.Module, buffers: dict[str, Tensor | None]) -> None:
    """In place, unless one has another form. Whatever shares them sees all of it or none."""

    def form(tensor: Tensor | None) -> object:
        return None if tensor is None else (tensor.shape, tensor.dtype)

    old: dict[str, Any] = layer._buffers
    if any(form(old[name]) != form(new) for name, new in buffers.items()):
        old.update(buffers)
        return
    for name, new in buffers.items():
        if new is not None:
            old[name].copy_(new)
