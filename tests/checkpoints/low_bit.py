"""4-bit, MX and W8A8 checkpoints. Each layer is packed, and read back, by its format's oracle."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from torch import nn

from checkpoints import oracles
from checkpoints.formats import edit_json, write_shards


@dataclass
class LowBit:
    recipe: str
    config: dict | None
    pack: Callable
    """From a float weight [N, K], its tensors and the weight that the oracle reads from them."""
    beside: dict = field(default_factory=dict)
    rounding: float = 0
    """How far the oracle's own arithmetic may be from the exact product, relatively."""


def _linear(weight):
    linear = nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.clone()
    return linear


def _scales_and_zeros(weight, group, is_symmetric, lowest=0):
    """[N, groups]. The zero points are random, so that every one appears."""
    parts = weight.split(weight.shape[1] if group == -1 else group, 1)
    scales = torch.stack([each.abs().amax(1) / 7 for each in parts], 1).half().float()
    return scales, torch.randint(*(8, 9) if is_symmetric else (lowest, 16), scales.shape)


def gptq(version="gptq", group=32, sym=False, desc_act=False, is_beside=False):
    def pack_32_rows(weight, order):
        """With a g_idx, the oracle's reader drops the outputs past K."""
        n, k = weight.shape
        layer = oracles.gptq_layer(version)(4, group, k, n, False, g_idx=True)
        layer.device = "cpu"
        lowest = 1 if version == "gptq" else 0  # This writer of v1 cannot store a zero point of 0.
        layer.pack(_linear(weight), *_scales_and_zeros(weight, group, sym, lowest))
        layer.g_idx = layer.g_idx[order]
        return layer.state_dict(), layer.float()(torch.eye(k)).T

    def pack(weight):
        order = (torch.randperm if desc_act else torch.arange)(weight.shape[1])
        states, read = zip(*(pack_32_rows(rows, order) for rows in weight.split(32)), strict=True)
        parts = ("qweight", "qzeros", "scales")
        joined = {part: torch.cat([state[part] for state in states], 1) for part in parts}
        return states[0] | joined, torch.cat(read)

    config = {"bits": 4, "group_size": group, "sym": sym, "desc_act": desc_act}
    config |= {"checkpoint_format": version} if version != "gptq" else {}
    if is_beside:
        return LowBit("int4", None, pack, {"quantize_config.json": config})
    return LowBit("int4", config | {"quant_method": "gptq"}, pack)


def _awq(weight):
    gemm, (scales, zeros) = oracles.awq_gemm(), _scales_and_zeros(weight, 32, False)
    wide, low = (each.repeat_interleave(32, 1) for each in (scales, -zeros * scales))
    inside = _linear(weight.clamp(low, low + 15 * wide))  # Its packer does not clamp.
    layer = gemm.WQLinear_GEMM.from_linear(inside, 4, 32, scales=scales.T, zeros=zeros.T)
    read = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
    return layer.state_dict(), read.T


def _modelopt(has_input_scale, weight):
    packed, scale, second = oracles.nvfp4_tensor().quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    tensors |= {"input_scale": torch.tensor(0.01)} if has_input_scale else {}
    return tensors, packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})


def _quark(weight):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[torch.randint(8, weight.shape)]
    codes = oracles.quark_fp4().pack(values * weight.sign(), True)
    exponents = torch.randint(-9, -5, (len(weight), weight.shape[1] // 32))
    read = oracles.quark_fp4().unpack(codes, True) * 2.0 ** exponents.repeat_interleave(32, 1)
    return {"weight": codes, "weight_scale": (exponents + 127).byte()}, read


def compressed(recipe, preset, inputs=None, is_reordered=False, stored_as=None, **weights):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=weights)
    if inputs:
        scheme.input_activations = scheme.input_activations.model_copy(update=inputs)
    scheme.format = stored_as or infer_module_format(nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(scheme.format)

    def pack(weight):
        state, k = {"weight": weight}, weight.shape[1]
        if recipe == "nvfp4":
            state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        limits = weight.unflatten(1, (-1, args.group_size or k)).aminmax(dim=2)
        found = calculate_qparams(*limits, args, state.get("weight_global_scale"))
        state |= dict(zip(("weight_scale", "weight_zero_point"), found, strict=True))
        tensors = compressor.compress(state, scheme)
        read = compressor.decompress(tensors, scheme)["weight"]
        if preset == "NVFP4":
            tensors["input_global_scale"] = torch.tensor([100.0])
        if inputs:
            tensors["input_scale"] = torch.tensor([0.1])
            tensors["input_zero_point"] = torch.tensor([3], dtype=torch.int8)
        if is_reordered:  # This version has no weight_g_idx, so its columns are shuffled here.
            columns, shifts = torch.randperm(k), torch.arange(0, 32, 4)
            nibbles = (tensors["weight_packed"][..., None] >> shifts & 15).flatten(1)[:, columns]
            tensors["weight_packed"] = (nibbles.unflatten(1, (-1, 8)) << shifts).sum(2).int()
            tensors["weight_g_idx"], read = (columns // args.group_size).int(), read[:, columns]
        return tensors, read

    group = scheme.model_dump(mode="json")
    group["weights"] |= {"actorder": "group"} if is_reordered else {}
    config = {
        "quant_method": "compressed-tensors",
        "format": group.pop("format"),
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
    return LowBit(recipe, config, pack, rounding=2**-8 * (recipe == "nvfp4"))  # It gives bf16.


_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_CHANNEL = {"strategy": "channel", "group_size": None}
_STATIC = {"strategy": "tensor", "dynamic": False, "symmetric": False}
LOW_BIT = {
    "gptq": gptq(),
    "gptq symmetric": gptq(sym=True, is_beside=True),
    "gptq v2": gptq("gptq_v2"),
    "gptq desc_act": gptq(desc_act=True),
    "gptq partial group": gptq("gptq_v2", 64, desc_act=True),
    "gptq one group": gptq(group=-1, desc_act=True),
    "awq": LowBit(
        "int4",
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"},
        _awq,
    ),
    "compressed int4": compressed("int4", "W4A16", group_size=32),
    "compressed asymmetric": compressed("int4", "W4A16_ASYM", group_size=16),
    "compressed channel": compressed("int4", "W4A16_ASYM", **_CHANNEL),
    "compressed g_idx": compressed("int4", "W4A16_ASYM", is_reordered=True, group_size=32),
    "compressed w4a8": compressed(
        "int4", "W4A8", stored_as="int-quantized", group_size=32, symmetric=False
    ),
    "compressed w8a8": compressed("int8", "W8A8"),
    "compressed w8a8 asymmetric inputs": compressed("int8", "W8A8", _STATIC),
    "compressed nvfp4": compressed("nvfp4", "NVFP4"),
    "compressed mxfp4": compressed("mxfp4", "MXFP4"),
    "compressed mxfp8": compressed("mxfp8", "MXFP8"),
    "modelopt": LowBit(
        "nvfp4",
        None,
        partial(_modelopt, True),
        {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}},
        2**-21,
    ),
    "modelopt w4a16": LowBit(
        "nvfp4",
        {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "ignore": ["lm_head"]},
        partial(_modelopt, False),
        rounding=2**-21,
    ),
    "quark": LowBit(
        "mxfp4",
        {
            "quant_method": "quark",
            "global_quant_config": {"weight": _FP4, "input_tensors": _FP4 | {"is_dynamic": True}},
            "export": {"weight_format": "real_quantized", "pack_method": "reorder"},
        },
        _quark,
    ),
}


def write(model, kind, folder, others=None):
    """Returns the oracle's weight of each layer. `others` has other kinds, by a part of a name."""
    model.save_pretrained(folder)
    tensors, values = load_file(folder / "model.safetensors", backend="pread"), {}
    (folder / "model.safetensors").unlink()
    for name in list(tensors):
        if tensors[name].dim() == 2 and re.search(r"\.(layers|h)\..*(?<!\.gate)\.weight$", name):
            layer, weight = name.removesuffix(".weight"), tensors.pop(name)
            own = next((each for part, each in (others or {}).items() if part in name), kind)
            parts, read = own.pack(weight.T.contiguous() if ".h." in name else weight)
            tensors |= {f"{layer}.{part}": each.contiguous() for part, each in parts.items()}
            values[layer] = read.detach().float()
    write_shards(tensors, folder)
    if kind.config:
        edit_json(folder / "config.json", lambda c: c.update(quantization_config=kind.config))
    for name, content in kind.beside.items():
        (folder / name).write_text(json.dumps(content))
    return values
