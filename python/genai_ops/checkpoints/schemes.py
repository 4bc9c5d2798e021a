"""What each format's config says about a layer."""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from genai_ops.checkpoints.files import is_ours, read_json
from genai_ops.runtime import core
from genai_ops.runtime.files import BadFileError
from genai_ops.weights.recipes import BLOCK, FORMATS, Format

CAP_KEY = "genai_ops_activation_scale_ub"
"""In config.json, since compressed-tensors has no place for it."""
FLOATS_KEY = "genai_ops_stored_as_floats"
"""In config.json: weights to quantize as they load, since transformers cannot read their codes."""
_MODELOPT_FILE = "hf_quant_config.json"
_KEYS = ("quantization_config", "compression_config")
STORABLE = {name: row for name, row in FORMATS.items() if not row.is_mixed}
"""The formats that checkpoints hold: plain codes and one tensor of scales."""


def kind_of(row: Format) -> str:
    """As compressed-tensors names the element's type."""
    return "float" if row.element.is_floating_point else "int"


_KINDS = {kind_of(row): kind_of(row) for row in STORABLE.values()}
_PACKINGS = (*(f"{kind}-quantized" for kind in _KINDS), "naive-quantized")
_UNROUNDED = ("dense", "fakequant")


@dataclass(frozen=True)
class Scheme:
    weights: tuple[str, ...]
    """What a weight may have one scale for: "tensor", "row" or "block"."""
    inputs: str | None
    """The same for an input, or "fixed". None leaves it as it is."""
    block: tuple[int, int] = BLOCK
    cap: float | None = None
    kind: str = "float"
    may_be_float: bool = False
    """Whether a weight that has scales may be stored unrounded."""


class LayerName(str):
    """A layer's name in the checkpoint, which also knows the layer in the model."""

    def __new__(cls, stored: str, path: str, module: Any) -> "LayerName":
        name = super().__new__(cls, stored)
        vars(name).update(path=path, module=module)
        return name


Schemes = Callable[[str], Scheme | None]
"""From a layer's name in the checkpoint."""
Config = dict[str, Any]


def _choice(config: Config, key: str, known: dict[Any, Any], default: object = None) -> Any:
    value = config.get(key, default)
    spelled = value.lower() if isinstance(value, str) else value
    if spelled not in list(known):  # It may be a dict.
        raise ValueError(f"{key} is {value!r}, but must be one of {', '.join(map(repr, known))}")
    return known[spelled]


def _require(config: Config, **wanted: object) -> None:
    for key, value in wanted.items():
        _choice(config, key, {value: True}, value)


def _block(value: Any) -> tuple[int, int]:
    n, k = map(int, value.split("x")) if isinstance(value, str) else value
    if type(n) is not int or type(k) is not int or min(n, k) < 1 or k % core.BLOCK_DEPTH_UNIT:
        raise ValueError(
            f"the blocks are {value!r}, but their K must be a multiple of {core.BLOCK_DEPTH_UNIT}"
        )
    return n, k


def _cap(value: Any, name: str = "activation_scale_ub") -> float | None:
    if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
        raise ValueError(f"{name} is {value!r}, but must be a positive number")
    return value


def _compressed_group(group: Config, cap: float | None) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    if weights is None:
        raise KeyError("weights")
    _choice(group, "format", dict.fromkeys((None, *_PACKINGS, *_UNROUNDED)))
    _require(group, output_activations=None)
    kind = _choice(weights, "type", _KINDS)
    for each in filter(None, (weights, inputs)):
        _choice(each, "type", {kind: True})
        _require(each, num_bits=8, symmetric=True)
    by = _choice(weights, "strategy", {"tensor": "tensor", "channel": "row", "block": "block"})
    block = _block(weights["block_structure"]) if by == "block" else BLOCK
    if inputs is None:
        return Scheme((by,), None, block, kind=kind)
    known = {"token": "row", "tensor": "tensor"} if inputs.get("dynamic") else {"tensor": "fixed"}
    if inputs.get("dynamic") and by == "block":
        _require(inputs, group_size=block[1] if inputs.get("strategy") == "group" else None)
        known["group"] = "block"
    return Scheme((by,), _choice(inputs, "strategy", known), block, cap, kind)


def _compressed_tensors(config: Config) -> Schemes:
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match, match_targets
    from pydantic import ValidationError

    config = config | (config.get("quantization_config") or {})  # Older writers nest it.
    if config.get("transform_config"):
        raise ValueError("it has a transform_config, which is not supported")
    _require(config.get("sparsity_config") or {}, format="dense")
    known = {key: config[key] for key in QuantizationConfig.model_fields if config.get(key)}
    try:
        parsed = QuantizationConfig.model_validate(copy.deepcopy(known)).model_dump(mode="json")
    except ValidationError as error:
        first = error.errors()[0]
        given = (
            first["input"]
            if isinstance(first["input"], dict)
            else {first["loc"][-1]: first["input"]}
        )
        where = ", ".join(
            f"{key} is {value!r}" for key, value in given.items() if value is not None
        )
        raise ValueError(f"{first['msg']}, where {where:.400}") from None
    _choice(parsed, "format", dict.fromkeys((*_PACKINGS, *_UNROUNDED, "mixed-precision")))
    is_unrounded = parsed["format"] in _UNROUNDED or parsed["quantization_status"] == "frozen"
    cap, ignore = _cap(config.get(CAP_KEY)), parsed["ignore"] or []
    by_target = {
        target: replace(_compressed_group(group, cap), may_be_float=is_unrounded)
        for group in parsed["config_groups"].values()
        for target in group["targets"]
    }
    for target in (*ignore, *by_target):
        re.compile(target.removeprefix("re:") if target.startswith("re:") else "")
    linear = torch.nn.Linear(1, 1, device="meta")

    def scheme_of(layer: str) -> Scheme | None:
        # Transformers matches a config with the model's names, and vLLM with the checkpoint's.
        module, names = getattr(layer, "module", None), (getattr(layer, "path", layer), str(layer))
        module = linear if module is None else module
        kept = [name for name in names if not is_match(name, module, ignore)]
        # One that is named goes before one of a class. An expert, say, is stored as a Linear.
        for kind in (torch.nn.Module(), module, linear):
            for name in kept:
                if targets := match_targets(name, kind, by_target):
                    return by_target[targets[0]]
        return None

    return scheme_of


def _fbgemm(config: Config) -> Schemes:
    scheme = Scheme(("row",), "row", cap=_cap(config.get("activation_scale_ub", 1200.0)))
    return lambda _: scheme


def _deepseek(config: Config) -> Schemes:
    inputs = _choice(config, "activation_scheme", {"dynamic": "row", "static": "fixed"}, "dynamic")
    size = config.get("weight_block_size")
    # With no word of the blocks, transformers assumes BLOCK. Older writers meant one scale.
    unsized = ("tensor", "row") if "weight_block_size" in config else ("block", "tensor", "row")
    scheme = Scheme(("block",), inputs, _block(size)) if size else Scheme(unsized, inputs)
    return lambda _: scheme


def _modelopt(config: Config) -> Schemes:
    known = {
        "fp8": Scheme(("tensor", "row"), "fixed"),
        "fp8_per_channel_per_token": Scheme(("row",), "row"),
        "fp8_pb_wo": Scheme(("block",), None),
    }
    scheme = _choice(config.get("quantization", config), "quant_algo", known)
    return lambda _: scheme


def _quark_layer(config: Config) -> Scheme:
    weight, inputs = config["weight"], config.get("input_tensors")
    for each in filter(None, (weight, inputs)):
        _choice(each, "dtype", dict.fromkeys(("fp8_e4m3", "fp8_e5m2")))
    scopes = {"per_tensor": "tensor", "per_channel": "row"}
    by = _choice(weight, "qscheme", scopes)
    if inputs is None:
        return Scheme((by,), None)
    known = scopes if inputs.get("is_dynamic") else {"per_tensor": "fixed"}
    return Scheme((by,), _choice(inputs, "qscheme", known))


def _quark(config: Config) -> Schemes:
    _require(config.get("export") or {}, weight_format="real_quantized")
    layers = {**(config.get("layer_quant_config") or {})}
    by_type = config.get("layer_type_quant_config") or {}
    layers.setdefault("*", by_type.get("Linear") or config["global_quant_config"])
    schemes = {pattern: _quark_layer(each) for pattern, each in layers.items()}
    return lambda layer: next(schemes[each] for each in schemes if fnmatchcase(layer, each))


_FORMATS = {
    "compressed-tensors": _compressed_tensors,
    "sparseml": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _deepseek,
    "modelopt": _modelopt,
    "quark": _quark,
}
METHODS = tuple(_FORMATS)


def read(folder: Path) -> Schemes | None:
    """None for a checkpoint that is not quantized."""
    return of_config(path := folder / "config.json", read_json(path), files_in(folder))


def files_in(folder: Path) -> Callable[[str], Path | None]:
    return lambda name: folder / name if (folder / name).exists() else None


def quantization_of(whole: Config) -> Any:
    homes = (whole, whole.get("text_config") or {})
    return next((home[key] for key in _KEYS for home in homes if home.get(key)), None)


def of_config(path: Path, whole: Config, find: Callable[[str], Path | None]) -> Schemes | None:
    """`find` gives another file of the checkpoint, if it has that."""
    try:
        config = quantization_of(whole)
        may_be_modelopts = (config or {}).get("quant_method") in (None, "modelopt")
        if may_be_modelopts and (beside := find(_MODELOPT_FILE)):
            config = read_json(path := beside) | {"quant_method": "modelopt"}
        if config is None or config.get("quant_method") == "genai_ops":
            return (lambda _: None) if whole.get(FLOATS_KEY) and is_ours(find) else None
        inner = config.get("quantization_config") or config
        default = "compressed-tensors" if "config_groups" in inner else None
        default = "modelopt" if "quant_algo" in config else default
        parse = _choice(config, "quant_method", _FORMATS, default)
        return parse(config | {CAP_KEY: whole.get(CAP_KEY)})
    except BadFileError:
        raise
    except KeyError as error:
        raise BadFileError(f"{path}: its quantization has no {error}") from None
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise BadFileError(f"{path}: its quantization is of an unknown scheme: {error}") from None


def remove_quantization(config: Any) -> None:
    """From a transformers config, whose own quantizer would otherwise run."""
    for each in (config, config.get_text_config(), config.get_text_config(decoder=True)):
        for key in _KEYS:
            vars(each).pop(key, None)


def stored_as_floats(folder: Path, model: Any) -> dict[str, tuple[str, float | None]]:
    """Each one's recipe and fixed input scale, by its name in the checkpoint."""
    if not is_ours(files_in(folder)):  # Transformers keeps the list when it saves other weights.
        return {}
    try:
        return {
            name: (
                _choice(each, "recipe", {key: key for key in FORMATS}),
                _cap(each.get("input_scale"), "input_scale"),
            )
            for name, each in (getattr(model.config, FLOATS_KEY, None) or {}).items()
        }
    except (ValueError, AttributeError) as error:
        raise BadFileError(
            f"{folder / 'config.json'}: its {FLOATS_KEY} is wrong: {error}"
        ) from None


def require_float(folder: Path) -> None:
    if read(folder) is not None:
        raise BadFileError(f"{folder / 'config.json'}: it is quantized already")
