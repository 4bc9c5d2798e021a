"""Writes a model as compressed-tensors."""

import copy
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops._tensors import require_dense
from genai_ops.checkpoints.folders import drafted
from genai_ops.checkpoints.names import Names
from genai_ops.checkpoints.schemes import CAP_KEY
from genai_ops.checkpoints.shards import DEFAULT_SHARD_BYTES, Spec, write_shards
from genai_ops.nn._recipes import Fp8Weight
from genai_ops.nn.convert import holds_fp8
from genai_ops.nn.experts import PROJECTIONS, Fp8Experts
from genai_ops.nn.linear import Fp8Linear

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}


def save_model(
    model: Any, path: str | os.PathLike[str], *, max_shard_bytes: int = DEFAULT_SHARD_BYTES
) -> None:
    """Write a quantized transformers model into a folder, whole or not at all.

    It replaces a model that is there, and keeps the other files.
    """
    save_with_files(model, Path(path), [], max_shard_bytes)


def save_with_files(
    model: Any, folder: Path, files: Iterable[Path], max_shard_bytes: int = DEFAULT_SHARD_BYTES
) -> None:
    """As `save_model`, with copies of `files` that appear in the same step."""
    if not isinstance(model, nn.Module) or not hasattr(model, "all_tied_weights_keys"):
        raise TypeError(
            f"save_model: model is a {type(model).__name__}, but must be a transformers model"
        )
    if not holds_fp8(model):
        raise ValueError("save_model: model has no FP8 layer; call quantize_model first")
    contents = _Contents(model)
    specs = {name: Spec.of(tensor.dtype, tensor.shape) for name, tensor in contents.tensors()}
    with drafted(folder) as draft:
        write_shards(draft, specs, _Contents(model).tensors(), max_shard_bytes)
        contents.config().save_pretrained(draft)
        if contents.model.can_generate():
            contents.model.generation_config.to_json_file(draft / "generation_config.json")
        for file in files:
            shutil.copyfile(file, draft / file.name)


def _scheme_of(weight: Fp8Weight) -> dict[str, Any]:
    strategies: dict[str, Any] = {
        "rowwise": ({"strategy": "channel"}, {"strategy": "token"}),
        "weight-only": ({"strategy": "channel"}, None),
        "tensorwise": ({"strategy": "tensor"}, {"strategy": "tensor"}),
        "groupwise": (
            {"strategy": "block", "block_structure": weight.block_size},
            {"strategy": "group", "group_size": weight.block_size[1]},
        ),
    }
    by, inputs = strategies[weight.recipe]
    if weight.input_scale is not None:
        inputs = {"strategy": "tensor"}
    dynamic = {"dynamic": weight.input_scale is None}
    return {
        "weights": {**_FP8, **by, "dynamic": False},
        "input_activations": inputs and {**_FP8, **inputs, **dynamic},
    }


class Description:
    """Builds a checkpoint's `quantization_config`, from each layer that it is told of."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.layers: dict[str, dict[str, None]] = {}
        """By their scheme's JSON."""
        self.ignored: list[str] = []
        self.caps: set[float | None] = set()

    def _spellings(self, layer: str) -> list[str]:
        """Transformers matches a config with its own names, and vLLM with the checkpoint's."""
        stored = self.names.in_a_checkpoint(f"{layer}.weight").removesuffix(".weight")
        return list(dict.fromkeys([stored, layer]))

    def add_float(self, layer: str) -> None:
        self.ignored += self._spellings(layer)

    def add_fp8(self, layer: str, weight: Fp8Weight) -> Iterator[tuple[str, Tensor]]:
        """Gives the layer's tensors."""
        if weight.codes.dtype != torch.float8_e4m3fn:
            raise ValueError(
                f"save_model: {layer}.weight is {weight.codes.dtype}, "
                "but the format holds only float8_e4m3fn"
            )
        targets = self.layers.setdefault(json.dumps(_scheme_of(weight)), {})
        targets.update(dict.fromkeys(self._spellings(layer)))
        self.caps.add(None if weight.input_scale_ub is None else weight.input_scale_ub.item())
        if len(self.caps) > 1:
            raise ValueError(
                f"save_model: {layer}.input_scale_ub differs from other layers', "
                "and the format holds one"
            )
        yield f"{layer}.weight", weight.codes
        yield (
            f"{layer}.weight_scale",
            weight.scale.reshape(1) if weight.recipe == "tensorwise" else weight.scale,
        )
        if weight.input_scale is not None:
            yield f"{layer}.input_scale", weight.input_scale

    def as_config(self) -> dict[str, Any]:
        schemes = sorted(self.layers, key=lambda scheme: -len(self.layers[scheme]))
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {
                f"group_{index}": {
                    "targets": list(self.layers[scheme]) if index else ["Linear"],
                    "format": "float-quantized",
                }
                | json.loads(scheme)
                for index, scheme in enumerate(schemes)
            },
            "ignore": list(dict.fromkeys(self.ignored)),
        }


class _Contents:
    """`config` describes what `tensors` has given."""

    def __init__(self, model: Any) -> None:
        self.model, self.names = model, Names(model)
        self.description, self.is_tied = Description(self.names), False

    def _of_module(self, path: str, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        if isinstance(module, Fp8Experts):
            for index in range(module.num_experts):
                for ours, stored in zip(PROJECTIONS, self.names.projections, strict=True):
                    yield from self.description.add_fp8(
                        f"{path}.{index}.{stored}", getattr(module, ours).of_expert(index)
                    )
            return
        own: dict[str, Any] = {}
        if isinstance(module, Fp8Linear):
            if hasattr(module, "mesh"):
                raise ValueError(
                    f"save_model: {path} is sharded; save the model before parallelize_module"
                )
            yield from self.description.add_fp8(path, module._held())
            own = {} if module.bias is None else {f"{path}.bias": module.bias}
        else:
            module._save_to_state_dict(own, f"{path}." if path else "", True)
            if getattr(own.get(f"{path}.weight"), "ndim", 0) == 2 and not isinstance(
                module, nn.Embedding
            ):
                self.description.add_float(path)
        yield from own.items()
        for name, child in module._modules.items():
            if child is not None:
                yield from self._of_module(f"{path}.{name}".lstrip("."), child)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for name, tensor in self._of_module("", self.model):
            if tensor is parameters.get(self.model.all_tied_weights_keys.get(name)):
                self.is_tied = True
            elif tensor.is_meta:
                raise ValueError(f"save_model: {name} is on the meta device, which holds no data")
            else:
                require_dense("save_model", name, tensor)
                yield self.names.in_a_checkpoint(name), tensor

    def config(self) -> Any:
        config = copy.deepcopy(self.model.config)
        config.architectures, config.dtype = [type(self.model).__name__], self.model.dtype
        if self.model.all_tied_weights_keys and not self.is_tied:
            config.tie_word_embeddings = False
        config.quantization_config = self.description.as_config()
        vars(config).pop(CAP_KEY, None)
        if cap := self.description.caps.pop():
            setattr(config, CAP_KEY, cap)
        return config
