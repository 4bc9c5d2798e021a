"""How one layer is quantized, and the checks that every format's config goes through."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from genai_ops.runtime import core
from genai_ops.weights.recipes import BLOCK, FORMATS, Format

CAP_KEY = "genai_ops_activation_scale_ub"
"""In config.json, since compressed-tensors has no place for it."""
STORABLE = {name: row for name, row in FORMATS.items() if not row.is_mixed}
"""The formats that checkpoints hold as plain codes and one tensor of scales."""


def kind_of(row: Format) -> str:
    """As compressed-tensors names the element's type."""
    return "float" if row.element.is_floating_point else "int"


@dataclass(frozen=True)
class Scheme:
    weights: tuple[str, ...]
    """What a weight may have one scale for: "tensor", "row" or "block"."""
    inputs: str | None
    """The same for an input, or "fixed". None leaves it as it is."""
    block: tuple[int, int] = BLOCK
    cap: float | None = None
    kind: str = "float"
    """Of an 8-bit code: "float" or "int". For a 4-bit or MX weight it is the recipe."""
    may_be_float: bool = False
    """Whether a weight that has scales may be stored unrounded."""
    drops_input_scales: bool = False
    """Whether the layer treats its input in its own way, whatever scales are stored for that."""
    layout: str = ""
    """For a 4-bit or MX weight, its writer's name for the tensors' layout."""
    is_symmetric: bool = True
    is_reordered: bool = False
    """Whether a tensor must give the group of each input feature."""


class LayerName(str):
    """A layer's name in the checkpoint, which also knows the layer in the model."""

    def __new__(cls, stored: str, path: str, module: Any) -> "LayerName":
        name = super().__new__(cls, stored)
        vars(name).update(path=path, module=module)
        return name


Schemes = Callable[[str], Scheme | None]
"""From a layer's name in the checkpoint."""
Config = dict[str, Any]


def choice(config: Config, key: str, known: dict[Any, Any], default: object = None) -> Any:
    value = config.get(key, default)
    spelled = value.lower() if isinstance(value, str) else value
    if spelled not in list(known):  # It may be a dict.
        raise ValueError(f"{key} is {value!r}, but must be one of {', '.join(map(repr, known))}")
    return known[spelled]


def require(config: Config, **wanted: object) -> None:
    for key, value in wanted.items():
        choice(config, key, {value: True}, value)


def checked_block(value: Any) -> tuple[int, int]:
    n, k = map(int, value.split("x")) if isinstance(value, str) else value
    if type(n) is not int or type(k) is not int or min(n, k) < 1 or k % core.BLOCK_DEPTH_UNIT:
        raise ValueError(
            f"the blocks are {value!r}, but their K must be a multiple of {core.BLOCK_DEPTH_UNIT}"
        )
    return n, k


def checked_cap(value: Any, name: str = "activation_scale_ub") -> float | None:
    if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
        raise ValueError(f"{name} is {value!r}, but must be a positive number")
    return value


def mixed_scheme(recipe: str, layout: str, group_size: Any, **options: Any) -> Scheme:
    """For a 4-bit or MX weight. Only INT4's groups vary in size, and -1 is all of K."""
    row, unit = FORMATS[recipe], core.MIXED_BLOCK_UNIT
    if not row.is_integer and group_size != row.block[1]:
        raise ValueError(f"group_size is {group_size!r}, but for {recipe} must be {row.block[1]}")
    if type(group_size) is not int or (group_size != -1 and (group_size < 1 or group_size % unit)):
        raise ValueError(f"group_size is {group_size!r}, but must be -1 or a multiple of {unit}")
    block = 1, max(int(group_size), 0)
    return Scheme((), None, block, kind=recipe, drops_input_scales=True, layout=layout, **options)
