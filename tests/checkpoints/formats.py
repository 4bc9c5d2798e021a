"""Checkpoints as each writer lays them out. Every layer's scales go in another shard than it.

The configs have the keys of compressed-tensors' QuantizationConfig, transformers' FbgemmFp8Config
and FineGrainedFP8Config, ModelOpt's export_hf_checkpoint and Quark's export_safetensors.
"""

import json
import re
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from transformers import FbgemmFp8Config, FineGrainedFP8Config

from models import by_blocks, through_fp8
from support import BF16, E4M3

WHOLE, ROW, BLOCK = (9999, 9999), (1, 9999), (128, 128)
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
INDEX, FIXED, CAP = "model.safetensors.index.json", 2.0**-6, 1.5


@dataclass
class Format:
    config: dict
    weights: tuple
    inputs: tuple | str | None
    stored: callable = lambda scale: scale
    key: str = "weight_scale"
    rounded: callable = lambda scale: scale
    cap: float | None = None
    beside: dict = field(default_factory=dict)

    def input_of(self, x):
        """As the layer sees it."""
        rows = x.reshape(-1, x.shape[-1])
        if self.inputs is None:
            return x.to(BF16).float()
        scale = FIXED if self.inputs == "fixed" else by_blocks(rows, *self.inputs, self.cap)
        return through_fp8(rows, scale).view(x.shape)


def _compressed(weights, inputs, block):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | weights,
        "input_activations": inputs and fp8 | inputs,
    }
    config = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
    }
    return lambda *rest, **options: Format(
        config | {"ignore": ["re:.*_head$"]},
        block,
        *rest,
        rounded=lambda scale: scale.to(BF16),
        **options,
    )


def _modelopt(algorithm):
    quantization = {
        "quant_algo": algorithm,
        "kv_cache_quant_algo": None,
        "exclude_modules": ["lm_head"],
    }
    return {"producer": {"name": "modelopt", "version": "0.35.0"}, "quantization": quantization}


def _quark(weight, inputs, is_dynamic):
    layer = {
        "weight": {"dtype": "fp8_e4m3", "qscheme": weight, "is_dynamic": False},
        "input_tensors": inputs
        and {"dtype": "fp8_e4m3", "qscheme": inputs, "is_dynamic": is_dynamic},
        "output_tensors": None,
    }
    export = {"weight_format": "real_quantized", "pack_method": "reorder", "kv_cache_group": []}
    return {
        "quant_method": "quark",
        "global_quant_config": layer,
        "layer_quant_config": {},
        "exclude": ["lm_head"],
        "export": export,
    }


def _power_of_two(scale):
    return scale.log2().ceil().exp2()


def _blocks(*size):
    return (
        {"strategy": "block", "block_structure": size},
        {"strategy": "group", "group_size": size[1], "dynamic": True},
        size,
    )


_DEEPSEEK, _TOKEN = FineGrainedFP8Config().to_dict(), {"strategy": "token", "dynamic": True}
_scalar, _flat = (lambda scale: scale.reshape(())), torch.flatten
FORMATS = {
    "compressed dynamic": _compressed({"strategy": "channel"}, _TOKEN, ROW)(ROW),
    "compressed static": _compressed(
        {"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}, WHOLE
    )("fixed", _flat),
    "compressed weight-only": _compressed({"strategy": "tensor"}, None, WHOLE)(None, _flat),
    "compressed blocks": _compressed(*_blocks(128, 128))((1, 128)),
    "compressed small blocks": _compressed(*_blocks(32, 64))((1, 64)),
    "fbgemm": Format(FbgemmFp8Config(activation_scale_ub=CAP).to_dict(), ROW, ROW, cap=CAP),
    "deepseek": Format(_DEEPSEEK, BLOCK, (1, 128), key="weight_scale_inv"),
    "deepseek e8m0": Format(
        _DEEPSEEK,
        BLOCK,
        (1, 128),
        lambda scale: scale.to(torch.float8_e8m0fnu),
        "weight_scale_inv",
        _power_of_two,
    ),
    "deepseek e8m0 bytes": Format(
        _DEEPSEEK,
        BLOCK,
        (1, 128),
        lambda scale: (scale.log2() + 127).byte(),
        "weight_scale_inv",
        _power_of_two,
    ),
    "fp8 static": Format(
        {"quant_method": "fp8", "activation_scheme": "static"}, WHOLE, "fixed", _scalar
    ),
    "modelopt": Format(None, WHOLE, "fixed", _scalar, beside=_modelopt("FP8")),
    "modelopt rows": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, ROW, ROW, _flat
    ),
    "modelopt blocks": Format(
        None, BLOCK, (1, 128), lambda scale: scale[:, None, :, None], beside=_modelopt("fp8_pb_wo")
    ),
    "quark": Format(_quark("per_tensor", "per_tensor", False), WHOLE, "fixed", _scalar),
    "quark rows": Format(_quark("per_channel", "per_channel", True), ROW, ROW, _flat),
    "quark weight-only": Format(_quark("per_channel", None, False), ROW, None, _flat),
}


def write(model, kind, folder):
    """Returns each quantized weight's values, by its layer's name in the checkpoint."""
    model.save_pretrained(folder)
    tensors, values = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for name, weight in list(tensors.items()):
        if weight.dim() == 2 and re.search(r"layers\..*(?<!\.gate)\.weight$", name):
            layer, scale = (
                name.removesuffix(".weight"),
                kind.rounded(by_blocks(weight, *kind.weights)),
            )
            tensors[name] = (weight / scale.float()).clamp(-448, 448).to(E4M3)
            tensors[f"{layer}.{kind.key}"] = (
                kind.stored(scale[:: kind.weights[0], :: kind.weights[1]]).contiguous().clone()
            )
            tensors |= (
                {f"{layer}.input_scale": torch.tensor(FIXED)} if kind.inputs == "fixed" else {}
            )
            values[layer] = tensors[name].float() * scale.float()
    write_shards(tensors, folder)
    edit_json(
        folder / "config.json",
        lambda config: config.update({"quantization_config": kind.config} if kind.config else {}),
    )
    if kind.beside:
        (folder / "hf_quant_config.json").write_text(json.dumps(kind.beside))
    return values


def write_shards(tensors, folder):
    places = {name: SHARDS["scale" in name] for name in tensors}
    for shard in SHARDS:
        save_file(
            {name: tensors[name] for name in tensors if places[name] == shard}, folder / shard
        )
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))


def edit_tensors(folder, change):
    tensors = {
        name: each.clone() for shard in SHARDS for name, each in load_file(folder / shard).items()
    }
    change(tensors)
    write_shards(tensors, folder)


def edit_json(path, change):
    change(found := json.loads(path.read_text()))
    path.write_text(json.dumps(found))
