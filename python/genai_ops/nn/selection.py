"""Which layers are quantized, and why each of the others stays float."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from genai_ops.nn.expert_weights import ExpertWeights
from genai_ops.nn.experts import is_fused_experts, why_experts_are_unfit
from genai_ops.nn.floats import is_conv1d, is_linear, is_plain
from genai_ops.nn.migration import accept_codes
from genai_ops.nn.readers import weight_readers
from genai_ops.weights.recipes import why_unfit

HEAD = "lm_head"
"""In `skip`, it stands for every output head."""
_REASON = "_genai_ops_stays_float"
_A_HEAD = "it is an output head"
_HEAD_NAME = re.compile(r"(^|[._])(heads?|classifier|score|logits|qa_outputs)([._]|$)")
_ROUTER_CLASS = re.compile(r"Router|Gating$|(TopK|MoE|Moe)Gate$")
_ROUTER_NAME = re.compile(r"(^|\.)(\w*router\w*|(\w+_)?gate|gating\w*|wg)(\.|$)")


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def checked_skip(caller: str, skip: Iterable[str]) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{caller}: skip must hold names, not {type(pattern).__name__}")
    return patterns


def matrix_elements(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters(recurse=False) if tensor.dim() > 1)


def _is_experts(module: nn.Module) -> bool:
    name = type(module).__name__
    is_float = "Norm" not in name and not isinstance(module, ExpertWeights)
    return "Expert" in name and is_float and matrix_elements(module) > 0


def _inputs(layer: Any) -> int:
    return layer.weight.shape[0 if is_conv1d(layer) else 1]


def _outputs(layer: Any) -> int:
    return layer.nf if is_conv1d(layer) else layer.out_features


class Selection:
    """Looks at a model's structure and code alone, so its weights may be on the meta device."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self.names: dict[nn.Module, list[str]] = {}
        """For each float linear layer and each module of experts, all the names that it has."""
        for name, module in self._modules.items():
            if is_linear(module) or _is_experts(module) or is_fused_experts(module):
                self.names.setdefault(module, []).append(name)
        self.readers = weight_readers(model)
        self._models: dict[str, Any] = {
            name: each for name, each in self._modules.items() if hasattr(each, "base_model_prefix")
        }
        self._heads = {
            each.get_output_embeddings()
            for each in self._models.values()
            if hasattr(each, "get_output_embeddings")
        }
        owners = Counter(each for module in model.modules() for each in module.parameters(False))
        self._tied = {
            name
            for name, each in model.named_parameters(remove_duplicate=False)
            if owners[each] > 1
        }
        for home, each in self._models.items():  # While a model loads, nothing is tied yet.
            for pair in (vars(each).get("all_tied_weights_keys") or {}).items():
                self._tied.update(f"{home}.{name}".lstrip(".") for name in pair)

    def _ancestors(self, name: str) -> list[tuple[nn.Module, str]]:
        """Each with the layer's name within it, the nearest first."""
        parts = name.split(".")
        return [
            (self._modules[".".join(parts[:depth])], ".".join(parts[depth:]))
            for depth in reversed(range(len(parts)))
        ]

    def _is_head(self, layer: nn.Module, name: str) -> bool:
        if layer in self._heads or _matches(name, HEAD):
            return True
        model: Any
        for model, inner in self._ancestors(name):
            if hasattr(model, "base_model_prefix"):
                if re.search(r"(^|\.)(layers?|h|blocks?)\.\d", inner) or (
                    model.base_model is not model
                    and inner.startswith(f"{model.base_model_prefix}.")
                ):
                    return False
                sizes = [getattr(model.config.get_text_config(), "vocab_size", None)]
                is_outside = model.base_model is not model and _outputs(layer) in sizes
                return is_outside or bool(_HEAD_NAME.search(inner))
        return False

    def _is_router(self, layer: nn.Module, name: str) -> bool:
        for owner, inner in self._ancestors(name)[:3]:
            has_experts = any("expert" in child for child in owner._modules)
            if "expert" in inner.rpartition(".")[0]:
                break
            if _ROUTER_CLASS.search(type(owner).__name__) and not has_experts:
                return True
            if (has_experts or "router" in inner) and _ROUTER_NAME.search(inner):
                return True
        return bool(_ROUTER_CLASS.search(type(layer).__name__))

    def _why_by_name(self, layer: nn.Module, name: str) -> str:
        ancestors = self._ancestors(name) if name else []
        for owner, inner in ancestors:
            if hasattr(owner, "adapter_layer_names") and not inner.startswith("base_layer"):
                return "it is an adapter"
            if inner.startswith(("lora_", "modules_to_save.")):
                return "it is an adapter"
            kept = (getattr(owner, f"_keep_in_fp32_modules{end}", None) for end in ("", "_strict"))
            if any(_matches(inner, pattern) for each in kept for pattern in each or ()):
                return "the model keeps it in fp32"
        if ancestors and type(ancestors[0][0]).__module__.startswith("sentence_transformers."):
            return "sentence-transformers saves it as floats"
        if not is_linear(layer):
            return ""
        if self._is_router(layer, name):
            return "it is a router"
        if f"{name}.weight" in self._tied and not self._is_head(layer, name):
            return "it shares its weight with another module"
        return ""

    def why_float(self, layer: nn.Module) -> str:
        """The reason that holds whatever `skip` says, if there is one."""
        for name in self.names[layer]:
            if reason := self._why_by_name(layer, name):
                return reason
        kind = type(layer).__name__
        if layer in self.readers:
            return f"its weight is read by {self.readers[layer]}"
        if not is_linear(layer):
            return (
                ""
                if is_fused_experts(layer)
                else f"{kind} is not on transformers' interface for experts"
            )
        return "" if is_plain(layer) else f"{kind} does more than a linear layer"

    def why_skipped(self, layer: nn.Module, skip: list[str]) -> str:
        named = (each for each in skip if any(_matches(name, each) for name in self.names[layer]))
        return next((f"skip has {each!r}" for each in named), "")

    def is_head(self, layer: nn.Module) -> bool:
        return is_linear(layer) and any(self._is_head(layer, name) for name in self.names[layer])

    def choose(self, caller: str, recipe: str, skip: Iterable[str]) -> dict[nn.Module, str]:
        """For each layer, why it stays float, or "". It warns of whatever may surprise."""
        patterns, reasons = checked_skip(caller, skip), {}
        for pattern in patterns:
            if pattern != HEAD and not any(_matches(name, pattern) for name in self._modules):
                _warn(f"{caller}: skip entry {pattern!r} matches nothing")
        for layer in self.names:
            if HEAD in patterns and self.is_head(layer):
                reasons[layer] = _A_HEAD
            else:
                reasons[layer] = self.why_skipped(layer, patterns) or self.why_float(layer)
            if not reasons[layer] and is_linear(layer):
                reasons[layer] = why_unfit(recipe, _inputs(layer))
            elif not reasons[layer]:
                reasons[layer] = why_experts_are_unfit(recipe, layer)
        chosen = [layer for layer, reason in reasons.items() if not reason]
        if heads := [layer for layer in chosen if self.is_head(layer)]:
            _warn(
                f"{caller}: skip lets the output head {self.names[heads[0]][0]!r} be quantized, "
                f"which costs quality; add {HEAD!r} to keep it float"
            )
        self._warn_if_little_is_chosen(caller, reasons, patterns)
        return reasons

    def _warn_if_little_is_chosen(
        self, caller: str, reasons: dict[nn.Module, str], skip: list[str]
    ) -> None:
        chosen = [layer for layer, reason in reasons.items() if not reason]
        out_of_reach = {
            module: name
            for name, module in self._modules.items()
            if not isinstance(module, nn.Embedding)
            and reasons.get(module, "unknown") not in ("", _A_HEAD)
            and not any(_matches(name, pattern) for pattern in skip)
        }
        if not chosen:
            _warn(f"{caller}: model has no nn.Linear layer to convert")
        elif sum(map(matrix_elements, out_of_reach)) > sum(map(matrix_elements, chosen)):
            largest = max(out_of_reach, key=matrix_elements)
            _warn(
                f"{caller}: most weights cannot be converted and stay as they are, "
                f"such as those of {out_of_reach[largest]!r} ({type(largest).__name__})"
            )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def record(model: nn.Module, reasons: dict[nn.Module, str]) -> None:
    """For `skipped_layers`. A reason is kept on its layer, so that it follows a copy."""
    embeddings = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
    for layer, reason in reasons.items():
        if reason:
            vars(layer)[_REASON] = reason
            accept_codes(layer, is_tied=layer._parameters.get("weight") in embeddings)


def skipped_layers(model: nn.Module) -> dict[str, str]:
    """The name of each linear layer, and each module of experts, that was left float, and why."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"skipped_layers: model must be a Module, not {type(model).__name__}")
    selection = Selection(model)
    return {
        names[0]: vars(layer).get(_REASON)
        or (_A_HEAD if selection.is_head(layer) else selection.why_float(layer))
        or "nothing has quantized it"
        for layer, names in selection.names.items()
    }
