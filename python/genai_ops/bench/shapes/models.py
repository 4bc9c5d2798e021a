"""The GEMMs of a Hugging Face config's model, found by building it on the meta device."""

import json
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from genai_ops.bench.shapes.entries import (
    Entry,
    Layer,
    MoeEntry,
    ShapeError,
    experts_for_tokens,
    for_tokens,
)
from genai_ops.bench.shapes.presets import PRESETS, preset
from genai_ops.runtime.extras import require_transformers

__all__ = ["PRESETS", "from_config", "preset"]

MOST_LAYERS = 4096
# Serving engines run projections of the same input as one GEMM.
_FUSED = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("q", "k", "v"): "qkv_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "qkv_a_proj",
    ("q_proj", "kv_a_proj_with_mqa"): "qkv_a_proj",
    ("gate_proj", "up_proj"): "gate_up_proj",
}
_NO_BEARING = re.compile("quantization_config|auto_map|_?(attn|experts)_implementation")
_COUNT = re.compile(r"\w{0,40}(layers?|experts)")
_TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
_CROSS_ATTENTION = re.compile("(?i)cross|encoder_attn|EncDec")
_ROUTER = re.compile(r"(^|\.)(router(\..*)?|gate|shared_expert_gate)$")


def _for_building(config: dict[str, Any]) -> dict[str, Any]:
    """Refuses a huge model, and drops what could stop the build but has no bearing on shapes."""
    kept = {key: value for key, value in config.items() if not _NO_BEARING.fullmatch(key)}
    for key, value in kept.items():
        if isinstance(value, dict):
            kept[key] = _for_building(value)
        elif _COUNT.fullmatch(key) and isinstance(value, int) and value > MOST_LAYERS:
            raise ShapeError(f"{key} is {value}, which is over the limit of {MOST_LAYERS}")
    return kept


def _build(config: dict[str, Any]) -> Any:
    """No code of the model's own is run."""
    import transformers

    named = getattr(transformers, str((config.get("architectures") or [""])[0]), None)
    kind: Any = getattr(named, "config_class", None)
    if config.get("model_type") in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[config["model_type"]]
    if kind is None:
        raise ShapeError(
            f"its model_type is {config.get('model_type')!r}, which transformers "
            f"{transformers.__version__} cannot build; list its shapes as MxNxK instead"
        )
    with tempfile.NamedTemporaryFile("w") as file:  # Only its reader knows how it spells infinity.
        json.dump({key: value for key, value in config.items() if key != "model_type"}, file)
        file.flush()
        built = kind.from_json_file(file.name)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about weights that are never made.
        if named is not None and type(built) not in transformers.MODEL_MAPPING:
            return named._from_config(built)
        return transformers.AutoModel.from_config(built, trust_remote_code=False)


def _language_model(config: dict[str, Any]) -> Any:
    """Of a model that also sees or hears, the part that reads text."""
    if not isinstance(text := config.get("text_config"), dict):
        return _build(config)
    try:
        return _build(text)
    except ValueError:  # It cannot stand alone.
        return _build(config).get_decoder()


def _weights(model: Any) -> Iterator[Layer]:
    """Those of the repeated blocks, by their full names. Routers are left out."""
    from transformers.pytorch_utils import Conv1D

    hidden = getattr(model.config, "hidden_size", None)
    for path, module in model.named_modules():
        is_in_a_block = re.search(r"\.\d+\.", f".{path}.")
        if not is_in_a_block or isinstance(module, nn.Embedding | nn.modules.conv._ConvNd):
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            name, sizes = name.removesuffix(".weight"), tuple(weight.shape)
            if len(sizes) < 2 or 0 in sizes or (_ROUTER.search(name) and sizes[0] < sizes[-1]):
                continue
            if isinstance(module, nn.Linear | Conv1D) and len(sizes) == 2:
                n, k = sizes[::-1] if isinstance(module, Conv1D) else sizes
                yield Layer(name, n, k)
            elif len(sizes) == 3 and re.search("(?i)expert|moe", type(module).__name__):
                count, n, k = sizes
                is_down = re.search("down|output", name.rpartition(".experts")[2])
                if getattr(module, "is_transposed", (k if is_down else n) == hidden):
                    n, k = k, n
                yield Layer(name, n, k, count)
            elif hidden and weight.numel() >= hidden * hidden:
                warnings.warn(
                    f"{type(module).__name__} has a weight of {list(sizes)} outside any "
                    "linear layer, which is not listed",
                    stacklevel=1,
                )


def _fused(weights: dict[str, Layer]) -> Iterator[Layer]:
    taken: set[str] = set()
    for name, layer in weights.items():
        home, _, leaf = name.rpartition(".")
        for parts, whole in _FUSED.items() if name not in taken else ():
            names = [f"{home}.{part}" for part in parts]
            if (
                leaf in parts
                and all(each in weights and weights[each][2:] == layer[2:] for each in names)
                and not _CROSS_ATTENTION.search(home)
            ):
                taken.update(names)
                n = sum(weights[each].n for each in names)
                yield layer._replace(label=f"{home}.{whole}", n=n)
                break
        if name not in taken:
            yield layer


def _distinct(layers: list[Layer]) -> list[Layer]:
    """Each once, under the shortest end of its name that tells it from the others."""
    in_a_list = re.compile(r"(?<=experts)\.(?:expert_)?\d+(?=\.)")
    counts = Counter(in_a_list.sub("", each.label) for each in layers)
    by_path: dict[Layer, None] = {}
    for label, n, k, groups in layers:
        name, is_listed = in_a_list.subn("", label)
        path = re.split(r"(?:^|\.)\d+\.", name, maxsplit=1)[-1]
        by_path[Layer(path, n, k, counts[name] if is_listed else groups)] = None
    start = re.compile(r"^.*?(?=(\b\w*experts?\.)?\w+$)")
    short = {each: each._replace(label=start.sub("", each.label, count=1)) for each in by_path}
    uses = Counter(each.label for each in set(short.values()))
    named = (brief if uses[brief.label] == 1 else full for full, brief in short.items())
    return list(dict.fromkeys(named))


def _layers_of(config: Any) -> tuple[list[Layer], Any]:
    """With the config that transformers has made of it."""
    if not isinstance(config, dict):
        raise ShapeError("it is not a transformer's config")
    require_transformers("reading a model's config")
    config = _for_building(config)
    try:
        model = _language_model(config)
    except (ShapeError, MemoryError):
        raise
    except Exception as error:  # Each model checks its config in its own way.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise ShapeError(f"transformers cannot build it: {reason}") from None
    layers = list(_fused({each.label: each for each in _weights(model)}))
    return _distinct(layers), model.config


def from_config(config: Any, tokens: Sequence[int]) -> list[Entry]:
    return for_tokens(_layers_of(config)[0], tokens)


def experts_from_config(config: Any, tokens: Sequence[int]) -> list[MoeEntry]:
    layers, built = _layers_of(config)
    top_k = next(filter(None, (getattr(built, name, None) for name in _TOP_K)), None)
    return experts_for_tokens(layers, max(top_k) if isinstance(top_k, list) else top_k, tokens)
