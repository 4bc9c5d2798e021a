"""What each format's config says about a layer."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from genai_ops._core import PACK_DEPTH
from genai_ops._files import BadFileError
from genai_ops.checkpoints.files import read_json
from genai_ops.nn._recipes import BLOCK

CAP_KEY = "genai_ops_activation_scale_ub"
"""In config.json, since compressed-tensors has no place for it."""


@dataclass(frozen=True)
class Scheme:
    weights: tuple[str, ...]
    """What a weight may have one scale for: "tensor", "row" or "block"."""
    inputs: str | None
    """The same for an input, or "fixed". None leaves it as it is."""
    block: tuple[int, int] = BLOCK
    cap: float | None = None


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
    if type(n) is not int or type(k) is not int or min(n, k) < 1 or k % PACK_DEPTH:
        raise ValueError(
            f"the blocks are {value!r}, but their K must be a multiple of {PACK_DEPTH}"
        )
    return n, k


def _cap(value: Any) -> float | None:
    if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
        raise ValueError(f"activation_scale_ub is {value!r}, but must be a positive number")
    return value


def _compressed_group(group: Config, cap: float | None) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    _choice(group, "format", dict.fromkeys((None, "float-quantized", "naive-quantized")))
    _require(group, output_activations=None)
    for each in filter(None, (weights, inputs)):
        _choice(each, "type", {"float": True})
        _require(each, num_bits=8, symmetric=True)
    by = _choice(weights, "strategy", {"tensor": "tensor", "channel": "row", "block": "block"})
    block = _block(weights["block_structure"]) if by == "block" else BLOCK
    if inputs is None:
        return Scheme((by,), None, block)
    known = {"token": "row", "tensor": "tensor"} if inputs.get("dynamic") else {"tensor": "fixed"}
    if inputs.get("dynamic") and by == "block":
        _require(inputs, group_size=block[1] if inputs.get("strategy") == "group" else None)
        known["group"] = "block"
    return Scheme((by,), _choice(inputs, "strategy", known), block, cap)


def _compressed_tensors(config: Config) -> Schemes:
    _choice(
        config, "format", dict.fromkeys(("float-quantized", "naive-quantized", "mixed-precision"))
    )
    if config.get("transform_config"):
        raise ValueError("it has a transform_config, which is not supported")

    def pattern(target: str) -> re.Pattern[str]:
        return re.compile(target[3:] if target.startswith("re:") else re.escape(target) + "$")

    ignored = [pattern(target) for target in config.get("ignore") or ()]
    groups = [
        (target, pattern(target), _compressed_group(group, _cap(config.get(CAP_KEY))))
        for group in config["config_groups"].values()
        for target in group["targets"]
    ]
    groups.sort(key=lambda each: each[0].startswith("re:"))  # A name goes before a pattern.
    # A target without a dot is a class.
    by_class = next(
        (scheme for target, _, scheme in groups if target.isidentifier() and target[0].isupper()),
        None,
    )

    def scheme_of(layer: str) -> Scheme | None:
        if any(each.match(layer) for each in ignored):
            return None
        return next((scheme for _, each, scheme in groups if each.match(layer)), by_class)

    return scheme_of


def _fbgemm(config: Config) -> Schemes:
    scheme = Scheme(("row",), "row", cap=_cap(config.get("activation_scale_ub", 1200.0)))
    return lambda _: scheme


def _deepseek(config: Config) -> Schemes:
    inputs = _choice(config, "activation_scheme", {"dynamic": "row", "static": "fixed"}, "dynamic")
    size = config.get("weight_block_size")
    scheme = Scheme(("block",), inputs, _block(size)) if size else Scheme(("tensor", "row"), inputs)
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
    by = _choice(weight, "qscheme", {"per_tensor": "tensor", "per_channel": "row"})
    if inputs is None:
        return Scheme((by,), None)
    known = (
        {"per_tensor": "tensor", "per_channel": "row"}
        if inputs.get("is_dynamic")
        else {"per_tensor": "fixed"}
    )
    return Scheme((by,), _choice(inputs, "qscheme", known))


def _quark(config: Config) -> Schemes:
    _require(config.get("export") or {}, weight_format="real_quantized")
    layers = {**(config.get("layer_quant_config") or {})}
    layers.setdefault(
        "*",
        (config.get("layer_type_quant_config") or {}).get("Linear")
        or config["global_quant_config"],
    )
    schemes = {pattern: _quark_layer(each) for pattern, each in layers.items()}
    return lambda layer: next(
        each for pattern, each in schemes.items() if fnmatchcase(layer, pattern)
    )


_FORMATS = {
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _deepseek,
    "modelopt": _modelopt,
    "quark": _quark,
}


def read(folder: Path) -> Schemes | None:
    """None for a checkpoint that is not quantized."""
    whole = read_json(path := folder / "config.json")
    try:
        config = whole.get("quantization_config") or (whole.get("text_config") or {}).get(
            "quantization_config"
        )
        if (beside := folder / "hf_quant_config.json").exists() and (config or {}).get(
            "quant_method"
        ) in (None, "modelopt"):
            config = read_json(path := beside) | {"quant_method": "modelopt"}
        if config is None:
            return None
        default = "modelopt" if "quant_algo" in config else None
        return _choice(config, "quant_method", _FORMATS, default)(
            config | {CAP_KEY: whole.get(CAP_KEY)}
        )
    except BadFileError:
        raise
    except KeyError as error:
        raise BadFileError(f"{path}: its quantization has no {error}") from None
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise BadFileError(f"{path}: its quantization is of an unknown scheme: {error}") from None


def require_float(folder: Path) -> None:
    if read(folder) is not None:
        raise BadFileError(f"{folder / 'config.json'}: it is quantized already")
