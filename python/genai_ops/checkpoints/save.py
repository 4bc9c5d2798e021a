"""Writes a model as compressed-tensors, or gpt-oss in its own format."""

import copy
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.checkpoints.description import Description
from genai_ops.checkpoints.folders import drafted
from genai_ops.checkpoints.names import Names
from genai_ops.checkpoints.schemes import CAP_KEY, FLOATS_KEY, HEAD_KEY, remove_quantization
from genai_ops.checkpoints.shards import DEFAULT_SHARD_BYTES, Spec, write_shards
from genai_ops.checkpoints.stacks import BLOCKS, SCALES
from genai_ops.nn.convert import is_quantized, is_sharded
from genai_ops.nn.embedding import TiedEmbedding
from genai_ops.nn.expert_kinds import Kind
from genai_ops.nn.expert_weights import ExpertWeights
from genai_ops.nn.experts import PROJECTIONS, QuantizedExperts, is_fused_experts
from genai_ops.nn.head import QuantizedHead
from genai_ops.nn.linear import QuantizedLinear
from genai_ops.runtime.extras import require_transformers_for
from genai_ops.runtime.tensors import require_dense
from genai_ops.weights.recipes import FORMATS, INPUT_SCALES, QuantizedWeight, quantize_weight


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
    require_transformers_for("save_model", model)
    if not isinstance(model, nn.Module) or not hasattr(model, "all_tied_weights_keys"):
        raise TypeError(
            f"save_model: model is a {type(model).__name__}, but must be a transformers model"
        )
    if not is_quantized(model):
        raise ValueError("save_model: model has no quantized layer; call quantize_model first")
    for path, module in model.named_modules():
        if hasattr(module, "adapter_layer_names"):
            raise ValueError(
                f"save_model: {path} has an adapter; save that with save_pretrained, "
                "and the base model before adding it"
            )
        if is_sharded(module):
            raise ValueError(f"save_model: {path} is sharded; save the model before sharding it")
    contents = _Contents(model)
    specs = {name: Spec.of(tensor.dtype, tensor.shape) for name, tensor in contents.tensors()}
    with drafted(folder) as draft:
        write_shards(draft, specs, _Contents(model).tensors(), max_shard_bytes)
        contents.config().save_pretrained(draft)
        if contents.model.can_generate():
            contents.model.generation_config.to_json_file(draft / "generation_config.json")
        for file in files:
            shutil.copyfile(file, draft / file.name)
    contents.description.warn("save_model", model)


def _is_as_gpt_oss(model: Any) -> bool:
    """Whether its published format holds it: all the experts are MXFP4, and nothing else is."""
    return model.config.model_type == "gpt_oss" and not any(
        (isinstance(each, QuantizedLinear) and not isinstance(each, QuantizedHead))
        or is_fused_experts(each)
        or (isinstance(each, ExpertWeights) and each._format is not FORMATS["mxfp4"])
        for each in model.modules()
    )


class _Contents:
    """`config` describes what `tensors` has given."""

    def __init__(self, model: Any) -> None:
        self.model, self.names = model, Names(model)
        self.description, self.is_tied = Description(self.names), False
        self._stored: dict[str, str] = {}
        self._has_quantized_head = False
        self._is_as_gpt_oss = _is_as_gpt_oss(model)

    def _of_a_weight(self, path: str, weight: QuantizedWeight) -> Iterator[tuple[str, Tensor]]:
        stored = self.description.stored_as(path)
        for name, tensor in self.description.add_quantized(path, weight):
            self._stored[name] = stored + name.removeprefix(path)
            yield name, tensor

    def _survives_as_floats(self, weights: ExpertWeights) -> bool:
        """Quantizing them again gives other codes if someone else chose their scales."""
        for held in map(weights.of_expert, range(weights.num_experts)):
            again = quantize_weight(held.recipe, held.dequantize(self.model.dtype))
            if not torch.equal(again.codes.view(torch.uint8), held.codes.view(torch.uint8)):
                return False
        return True

    def _of_experts(self, path: str, module: QuantizedExperts) -> Iterator[tuple[str, Tensor]]:
        kind, projections = module.kind, dict(module.named_children())
        spelling = self.names.spelling_of(path, kind)
        is_dynamic_fp8 = all(
            each._format.is_fp8 and getattr(each, name) is None
            for each in module.projections()
            for name in INPUT_SCALES
        )
        recipes = {each.recipe for each in module.projections()}
        as_floats = not spelling and is_dynamic_fp8 and len(recipes) == 1
        as_floats = as_floats and all(map(self._survives_as_floats, module.projections()))
        for stack, names in kind.stacks.items():
            parts: list[Any] = [projections[name] for name in names]
            if self._is_as_gpt_oss:
                yield from self._as_gpt_oss(f"{path}.{stack}", kind, parts)
            elif as_floats:
                if stack != "down_proj":
                    self.description.add_as_floats(f"{path}.{stack}", parts[0].recipe, None)
                floats = [each.dequantize(self.model.dtype) for each in parts]
                yield f"{path}.{stack}", kind.joined(floats)
            else:
                self.description.add_experts(path, kind, parts[0].recipe)
                for name, part in zip(names, parts, strict=True):
                    stored = (spelling or PROJECTIONS)[PROJECTIONS.index(name)]
                    for index in range(module.num_experts):
                        yield from self._of_a_weight(
                            f"{path}.{index}.{stored}", part.of_expert(index)
                        )
            if kind.has_bias:
                yield f"{path}.{stack}_bias", kind.joined([each.bias for each in parts])
            elif any(each.bias is not None for each in parts):
                raise ValueError(
                    f"save_model: {path} has a bias, and the model's experts have none"
                )
        for name, child in projections.items():
            if name not in PROJECTIONS:
                yield from self._of_module(f"{path}.{name}", child)

    def _as_gpt_oss(self, name: str, kind: Kind, parts: list[Any]) -> Iterator[tuple[str, Tensor]]:
        untransposed = replace(kind, is_transposed=False)
        scales = untransposed.joined([each.weight_scale for each in parts])
        yield name + SCALES, scales
        yield (
            name + BLOCKS,
            untransposed.joined([each.weight for each in parts]).view(*scales.shape, -1),
        )

    def _of_the_head(self, path: str, head: QuantizedHead) -> dict[str, Any]:
        """As floats, since no other reader lets an embedding share codes."""
        self.description.add_float(path)
        self._has_quantized_head = True
        bias = {} if head.bias is None else {f"{path}.bias": head.bias}
        is_shared = getattr(self.model.get_input_embeddings(), "head", None) is head
        if is_shared and getattr(self.model.config, "tie_word_embeddings", False):
            self.is_tied = True
            return bias
        return {f"{path}.weight": head.dequantize(self.model.dtype)} | bias

    def _of_module(self, path: str, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        if isinstance(module, QuantizedExperts):
            yield from self._of_experts(path, module)
            return
        own: dict[str, Any] = {}
        if isinstance(module, QuantizedHead):
            own = self._of_the_head(path, module)
        elif isinstance(module, TiedEmbedding):
            own = {f"{path}.weight": module.weight}
        elif isinstance(module, QuantizedLinear):
            if module.was_transposed and not module._format.is_mixed:
                self.description.add_as_floats(f"{path}.weight", module.recipe, module.input_scale)
                yield f"{path}.weight", module.dequantize(self.model.dtype).T
            else:
                if module.was_transposed:
                    self.description.add_transposed(path)
                yield from self._of_a_weight(path, module._held())
            own = {} if module.bias is None else {f"{path}.bias": module.bias}
        else:
            module._save_to_state_dict(own, f"{path}." if path else "", True)
            has_a_matrix = getattr(own.get(f"{path}.weight"), "ndim", 0) == 2
            if has_a_matrix and not isinstance(module, nn.Embedding):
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
                yield self._stored.get(name) or self.names.in_a_checkpoint(name), tensor

    def config(self) -> Any:
        config = copy.deepcopy(self.model.config)
        config.architectures, config.dtype = [type(self.model).__name__], self.model.dtype
        could_tie = self.model.all_tied_weights_keys or self.model._tied_weights_keys is not None
        if could_tie and not self.is_tied:
            for each in (config, config.get_text_config()):
                each.tie_word_embeddings = False
        remove_quantization(config)
        for key in (CAP_KEY, FLOATS_KEY, HEAD_KEY, "_is_quantized"):
            vars(config).pop(key, None)
        vars(config).update(self.description.config_entries(not self.model.can_generate()))
        if self._has_quantized_head:
            vars(config)[HEAD_KEY] = True
        if self._is_as_gpt_oss:
            floats = list(dict.fromkeys(self.description.ignored))
            config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": floats}
        return config
