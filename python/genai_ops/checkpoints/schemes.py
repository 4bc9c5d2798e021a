"""What each format's config says about a layer."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from genai_ops.checkpoints.compressed_config import compressed_tensors
from genai_ops.checkpoints.files import is_ours, read_json
from genai_ops.checkpoints.int4_configs import GPTQ_FILE, awq, gptq
from genai_ops.checkpoints.scheme import CAP_KEY as CAP_KEY
from genai_ops.checkpoints.scheme import STORABLE as STORABLE
from genai_ops.checkpoints.scheme import Config as Config
from genai_ops.checkpoints.scheme import LayerName as LayerName
from genai_ops.checkpoints.scheme import Scheme as Scheme
from genai_ops.checkpoints.scheme import Schemes as Schemes
from genai_ops.checkpoints.scheme import checked_block, checked_cap, choice, mixed_scheme, require
from genai_ops.checkpoints.scheme import kind_of as kind_of
from genai_ops.runtime.files import BadFileError
from genai_ops.weights.recipes import BLOCK as BLOCK
from genai_ops.weights.recipes import FORMATS

HEAD_KEY = "genai_ops_quantized_head"
"""In a config: the head is stored as floats, which `quantize_head` turns back into its codes."""
FLOATS_KEY = "genai_ops_stored_as_floats"
"""In config.json: weights to quantize as they load, since transformers cannot read their codes."""
_MODELOPT_FILE = "hf_quant_config.json"
_KEYS = ("quantization_config", "compression_config")


def _fbgemm(config: Config) -> Schemes:
    scheme = Scheme(("row",), "row", cap=checked_cap(config.get("activation_scale_ub", 1200.0)))
    return lambda _: scheme


def _deepseek(config: Config) -> Schemes:
    inputs = choice(config, "activation_scheme", {"dynamic": "row", "static": "fixed"}, "dynamic")
    size = config.get("weight_block_size")
    # With no word of the blocks, transformers assumes BLOCK. Older writers meant one scale.
    unsized = ("tensor", "row") if "weight_block_size" in config else ("block", "tensor", "row")
    scheme = Scheme(("block",), inputs, checked_block(size)) if size else Scheme(unsized, inputs)
    return lambda _: scheme


def _modelopt(config: Config) -> Schemes:
    known = {
        "fp8": Scheme(("tensor", "row"), "fixed"),
        "fp8_per_channel_per_token": Scheme(("row",), "row"),
        "fp8_pb_wo": Scheme(("block",), None),
    }
    config = config.get("quantization", config)
    scheme = choice(config, "quant_algo", known | dict.fromkeys(("nvfp4", "w4a16_nvfp4")))
    scheme = scheme or mixed_scheme("nvfp4", "modelopt", config.get("group_size") or 16)
    return lambda _: scheme


def _quark_layer(config: Config) -> Scheme:
    weight, inputs = config["weight"], config.get("input_tensors")
    if isinstance(weight, list):
        raise ValueError("its weights are quantized in several stages, which is not supported")
    fp8 = dict.fromkeys(("fp8_e4m3", "fp8_e5m2"), False)
    if choice(weight, "dtype", fp8 | {"fp4": True}):
        choice(weight, "scale_format", {"e8m0": True})
        require(weight, qscheme="per_group")
        return mixed_scheme("mxfp4", "quark", weight.get("group_size"))
    if inputs:
        choice(inputs, "dtype", fp8)
    scopes = {"per_tensor": "tensor", "per_channel": "row"}
    by = choice(weight, "qscheme", scopes)
    if inputs is None:
        return Scheme((by,), None)
    known = scopes if inputs.get("is_dynamic") else {"per_tensor": "fixed"}
    return Scheme((by,), choice(inputs, "qscheme", known))


def _quark(config: Config) -> Schemes:
    require(config.get("export") or {}, weight_format="real_quantized")
    layers = {**(config.get("layer_quant_config") or {})}
    by_type = config.get("layer_type_quant_config") or {}
    layers.setdefault("*", by_type.get("Linear") or config["global_quant_config"])
    schemes = {pattern: _quark_layer(each) for pattern, each in layers.items()}
    return lambda layer: next(schemes[each] for each in schemes if fnmatchcase(layer, each))


def _gpt_oss(_: Config) -> Schemes:
    """Only the experts' stacks are quantized."""
    scheme = mixed_scheme("mxfp4", "gpt-oss", FORMATS["mxfp4"].block[1])
    return lambda layer: scheme if ".experts." in layer else None


_FORMATS = {
    "compressed-tensors": compressed_tensors,
    "sparseml": compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _deepseek,
    "modelopt": _modelopt,
    "quark": _quark,
    "gptq": gptq,
    "awq": awq,
    "mxfp4": _gpt_oss,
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
        elif config is None or config.get("quant_method") == "gptq":
            settings = read_json(beside) if (beside := find(GPTQ_FILE)) else {}
            if beside and (config or "bits" in settings):  # Other tools use that file's name too.
                path = path if config else beside
                config = {"quant_method": "gptq"} | settings | (config or {})
        if config is None or config.get("quant_method") == "genai_ops":
            is_in_floats = whole.get(FLOATS_KEY) or whole.get(HEAD_KEY)
            return (lambda _: None) if is_in_floats and is_ours(find) else None
        inner = config.get("quantization_config") or config
        default = "compressed-tensors" if "config_groups" in inner else None
        default = "modelopt" if "quant_algo" in config else default
        default = "bitsandbytes" if config.keys() & {"load_in_4bit", "load_in_8bit"} else default
        parse = choice(config, "quant_method", _FORMATS, default)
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
                choice(each, "recipe", {key: key for key in FORMATS}),
                checked_cap(each.get("input_scale"), "input_scale"),
            )
            for name, each in (getattr(model.config, FLOATS_KEY, None) or {}).items()
        }
    except (ValueError, AttributeError) as error:
        raise BadFileError(
            f"{folder / 'config.json'}: its {FLOATS_KEY} is wrong: {error}"
        ) from None


def require_float(folder: Path) -> None:
    whole = read_json(path := folder / "config.json")
    whole.pop(HEAD_KEY, None)  # That head is stored as floats, like the rest.
    if of_config(path, whole, files_in(folder)) is not None:
        raise BadFileError(f"{folder / 'config.json'}: it is quantized already")
