"""The config of compressed-tensors, which that library parses."""

import copy
import re
from dataclasses import replace

import torch

from genai_ops.checkpoints.scheme import (
    CAP_KEY,
    STORABLE,
    Config,
    Scheme,
    Schemes,
    checked_block,
    checked_cap,
    choice,
    kind_of,
    mixed_scheme,
    require,
)
from genai_ops.weights.recipes import BLOCK

MIXED_FORMATS = {
    "int4": "pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}
"""Its name for each 4-bit and MX recipe."""
_KINDS = {kind_of(row): kind_of(row) for row in STORABLE.values()}
_PACKINGS = (*(f"{kind}-quantized" for kind in _KINDS), "naive-quantized")
_UNROUNDED = ("dense", "fakequant")


def _mixed_recipe(group: Config, kind: str) -> str:
    """Or "" for 8-bit codes with float scales."""
    weights = group["weights"]
    if choice(weights, "num_bits", {4: False, 8: True}):
        is_mx = group["format"] == MIXED_FORMATS["mxfp8"] or "uint8" in weights.get(
            "scale_dtype", ""
        )
        return "mxfp8" if kind == "float" and is_mx else ""
    if kind == "int":
        return "int4"
    return choice(weights, "strategy", {"group": "mxfp4", "tensor_group": "nvfp4"})


def _mixed_group(group: Config, recipe: str) -> Scheme:
    weights, own = group["weights"], MIXED_FORMATS[recipe]
    if recipe != "int4":
        choice(group, "format", dict.fromkeys((own, None)))
        require(weights, symmetric=True)
        return mixed_scheme(recipe, own, weights["group_size"])
    layouts = {own: own, None: own} | dict.fromkeys(("int-quantized", "naive-quantized"), "bytes")
    size = choice(weights, "strategy", {"group": weights["group_size"], "channel": -1})
    options = {"is_symmetric": weights["symmetric"], "is_reordered": group["is_reordered"]}
    return mixed_scheme(recipe, choice(group, "format", layouts), size, **options)


def _take_out_reordering(config: Config) -> set[str]:
    """Gives the groups whose layers have a weight_g_idx, which the library no longer accepts."""
    names, groups = set(), config.get("config_groups")
    for name, group in groups.items() if isinstance(groups, dict) else ():
        weights = group.get("weights") if isinstance(group, dict) else None
        actorder = weights.get("actorder") if isinstance(weights, dict) else None
        if str(actorder).lower() in ("true", "group", "dynamic"):
            del group["weights"]["actorder"]
            names.add(name)
    return names


def _compressed_group(group: Config, cap: float | None, may_be_float: bool) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    if weights is None:
        raise KeyError("weights")
    require(group, output_activations=None)
    kind = choice(weights, "type", _KINDS)
    if recipe := _mixed_recipe(group, kind):
        return _mixed_group(group, recipe)
    if kind == "int" and group["format"] == MIXED_FORMATS["int4"]:
        raise ValueError("num_bits is 8, but in the format 'pack-quantized' it must be 4")
    choice(group, "format", dict.fromkeys((None, *_PACKINGS, *_UNROUNDED)))
    require(weights, symmetric=True)
    by = choice(weights, "strategy", {"tensor": "tensor", "channel": "row", "block": "block"})
    block = checked_block(weights["block_structure"]) if by == "block" else BLOCK
    scheme = Scheme((by,), None, block, kind=kind, may_be_float=may_be_float)
    if inputs is None:
        return scheme
    require(inputs, type=kind, num_bits=8)
    if kind == "int" and not inputs["symmetric"]:  # The GEMM has no zero point for its input.
        return replace(scheme, inputs="row", cap=cap, drops_input_scales=True)
    require(inputs, symmetric=True)
    known = {"token": "row", "tensor": "tensor"} if inputs.get("dynamic") else {"tensor": "fixed"}
    if inputs.get("dynamic") and by == "block":
        require(inputs, group_size=block[1] if inputs.get("strategy") == "group" else None)
        known["group"] = "block"
    return replace(scheme, inputs=choice(inputs, "strategy", known), cap=cap)


def compressed_tensors(config: Config) -> Schemes:
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import is_match, match_targets
    from pydantic import ValidationError

    config = config | (config.get("quantization_config") or {})  # Older writers nest it.
    if config.get("transform_config"):
        raise ValueError("it has a transform_config, which is not supported")
    require(config.get("sparsity_config") or {}, format="dense")
    known = {key: config[key] for key in QuantizationConfig.model_fields if config.get(key)}
    reordered = _take_out_reordering(known := copy.deepcopy(known))
    try:
        parsed = QuantizationConfig.model_validate(known).model_dump(mode="json")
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
    formats = (*_PACKINGS, *MIXED_FORMATS.values(), *_UNROUNDED)
    shared = choice(parsed, "format", {name: name for name in formats} | {"mixed-precision": None})
    for name, group in parsed["config_groups"].items():
        group.update(format=group.get("format") or shared, is_reordered=name in reordered)
    is_unrounded = parsed["format"] in _UNROUNDED or parsed["quantization_status"] == "frozen"
    cap, ignore = checked_cap(config.get(CAP_KEY)), parsed["ignore"] or []
    by_target = {
        target: _compressed_group(group, cap, is_unrounded)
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
