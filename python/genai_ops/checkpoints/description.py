"""What a checkpoint's config says of its layers, in compressed-tensors' terms."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from genai_ops.checkpoints import words
from genai_ops.checkpoints.compressed_config import MIXED_FORMATS
from genai_ops.checkpoints.names import Names
from genai_ops.checkpoints.schemes import CAP_KEY, FLOATS_KEY, kind_of
from genai_ops.nn.expert_kinds import Kind
from genai_ops.nn.expert_kinds import kind_of as kind_of_experts
from genai_ops.ops.codes import joined_nibbles, split_nibbles
from genai_ops.weights.recipes import FORMATS, Block, QuantizedWeight


def _strategy(block: Block, by_row: str) -> dict[str, Any]:
    rows, depth = block
    if not depth:
        return {"strategy": by_row if rows else "tensor"}
    if rows == 1 and by_row == "token":
        return {"strategy": "group", "group_size": depth}
    return {"strategy": "block", "block_structure": block}


def _mixed_scheme_of(layer: str, weight: QuantizedWeight) -> dict[str, Any]:
    row, group = weight.format, weight.format.block[1]
    own = FORMATS[weight.recipe].block[1]
    if not row.is_integer and group != own:
        raise ValueError(
            f"save_model: {layer} has blocks of {group}, "
            f"but the format holds {weight.recipe} only in {own}"
        )
    weights: dict[str, Any] = {
        "num_bits": row.bits,
        "type": "int" if row.is_integer else "float",
        "symmetric": weight.zero_point is None,
        "strategy": "tensor_group" if row.tensor_scale else "group",
        "group_size": group,
        "dynamic": False,
    }
    if not row.is_integer:
        weights["scale_dtype"] = str(row.scale)
    elif weight.order is not None:
        weights["actorder"] = "group"
    elif own != group == weight.shape[1]:
        weights |= {"strategy": "channel", "group_size": None}
    return {"format": MIXED_FORMATS[weight.recipe], "weights": weights, "input_activations": None}


def _mixed_tensors(weight: QuantizedWeight) -> Iterator[tuple[str, Tensor]]:
    row, codes = weight.format, weight.codes
    if weight.order is not None:  # The format keeps the input's order, and says each one's group.
        columns = weight.order.argsort()
        codes = joined_nibbles(split_nibbles(codes).index_select(1, columns))
        yield "weight_g_idx", (columns // row.block[1]).int()
    if row.is_integer:
        codes = words.words_of(codes)
        yield "weight_shape", torch.tensor(weight.shape)
    yield "weight_packed" if row.bits == 4 else "weight", codes
    yield "weight_scale", weight.scale
    if weight.zero_point is not None:
        yield "weight_zero_point", words.packed_along_rows(weight.zero_point)
    if weight.global_scale is not None:
        yield "weight_global_scale", weight.global_scale


def _scheme_of(weight: QuantizedWeight) -> dict[str, Any]:
    row, is_dynamic = weight.format, weight.input_scale is None
    element = {"num_bits": row.bits, "type": kind_of(row), "symmetric": True}
    block = row.activation_block
    # Compressed-tensors fails on a partial group. We load this as the same recipe.
    if block[1] and weight.codes.shape[1] % block[1]:
        block = (1, 0)
    inputs = element | _strategy(block if is_dynamic else (0, 0), "token")
    has_inputs = row.quantizes_input or not is_dynamic
    return {
        "format": f"{kind_of(row)}-quantized",
        "weights": element | _strategy(row.block, "channel") | {"dynamic": False},
        "input_activations": inputs | {"dynamic": is_dynamic} if has_inputs else None,
    }


class Description:
    """Builds a checkpoint's `quantization_config`, from each layer that it is told of."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.layers: dict[str, dict[str, None]] = {}
        """By their scheme's JSON."""
        self.ignored: list[str] = []
        self.caps: set[float | None] = set()
        self.floats: dict[str, dict[str, Any]] = {}
        self.experts: set[str] = set()
        """Those that are quantized, and stored one by one."""
        self.unreadable: list[str] = []
        """Why transformers cannot read the checkpoint."""

    def stored_as(self, layer: str, weight: str = "") -> str:
        """A layer's name in the checkpoint, where its scales must be beside a `weight`."""
        stored, _, part = (weight or self.names.in_a_checkpoint(f"{layer}.weight")).rpartition(".")
        is_followed = self.names.in_the_model(f"{stored}.weight_scale") == f"{layer}.weight_scale"
        return stored if part == "weight" and is_followed else layer

    def _spellings(self, layer: str) -> list[str]:
        """Transformers matches a config with its own names, and vLLM with the checkpoint's."""
        return list(dict.fromkeys([self.stored_as(layer), layer]))

    def add_float(self, layer: str) -> None:
        self.ignored += self._spellings(layer)

    def add_as_floats(self, weight: str, recipe: str, input_scale: Tensor | None) -> None:
        """A quantized layer whose weight is stored in floats."""
        fixed = {} if input_scale is None else {"input_scale": input_scale.item()}
        self.floats[self.names.in_a_checkpoint(weight)] = {"recipe": recipe} | fixed

    def add_experts(self, path: str, kind: Kind, recipe: str) -> None:
        self.experts.add(path)
        row = FORMATS[recipe]
        if not self.names.spelling_of(path, kind):
            self.unreadable.append(f"it reads experts such as {path} only as one float tensor")
        elif kind.takes_routing and row.is_fp8 and row.is_blocked:
            self.unreadable.append(f"it does not apply block scales to experts such as {path}")
        elif kind.takes_routing and (row.tensor_scale or (row.bits == 8 and not row.is_fp8)):
            self.unreadable.append(f"it misreads {recipe} experts such as {path}")

    def warn(self, caller: str, model: Any) -> None:
        kinds = [json.loads(scheme)["weights"] for scheme in self.layers]
        is_fp8 = all((each["type"], each["num_bits"]) == ("float", 8) for each in kinds)
        for path, module in model.named_modules() if kinds else ():
            if path in self.experts or not (kind := kind_of_experts(module)):
                continue
            if not kind.takes_routing:
                self.unreadable.append(f"it wants each expert of {path} as a layer of its own")
            elif not is_fp8 and self.names.spelling_of(path, kind):
                self.unreadable.append(f"it takes the float experts of {path} for packed ones")
        quantized = [name for names in self.layers.values() for name in names]
        for target in self.names.split_weights() if quantized else ():
            if not any(name.endswith(target.removesuffix(".weight")) for name in quantized):
                self.unreadable.append(
                    f"it fails on such a model unless that has a quantized {target}"
                )
        if self.unreadable:
            warnings.warn(
                f"{caller}: transformers cannot read this checkpoint alone, since "
                f"{self.unreadable[0]}; use load_model, or compat.install_in_transformers()",
                stacklevel=4,
            )
        elif model.dtype != torch.bfloat16 and any("scale_dtype" in each for each in kinds):
            warnings.warn(
                f"{caller}: transformers alone runs MX and NVFP4 weights only in bfloat16, "
                f"and this model is {model.dtype}; give from_pretrained dtype=torch.bfloat16",
                stacklevel=4,
            )
        if self.floats:
            warnings.warn(
                f"{caller}: {len(self.floats)} weights, such as {next(iter(self.floats))}, take as "
                "much room as floats, the only form in which transformers reads them; genai_ops "
                "quantizes them as they load",
                stacklevel=4,
            )

    def add_transposed(self, layer: str) -> None:
        """A 4-bit or MX layer in place of a `Conv1D`. Its floats would not give its codes back."""
        self.unreadable.append(f"it reads a Conv1D such as {layer} only as floats")

    def _add_target(self, layer: str, scheme: dict[str, Any]) -> None:
        self.layers.setdefault(json.dumps(scheme), {}).update(dict.fromkeys(self._spellings(layer)))

    def add_quantized(self, layer: str, weight: QuantizedWeight) -> Iterator[tuple[str, Tensor]]:
        """Gives the layer's tensors."""
        if weight.format.is_mixed:
            self._add_target(layer, _mixed_scheme_of(layer, weight))
            if weight.order is not None:
                self.unreadable.append(
                    "compressed-tensors 0.21 refuses the weight_g_idx "
                    f"that {layer} needs for desc_act"
                )
            yield from ((f"{layer}.{part}", tensor) for part, tensor in _mixed_tensors(weight))
            return
        if weight.codes.dtype != weight.format.element:
            raise ValueError(
                f"save_model: {layer}.weight is {weight.codes.dtype}, "
                f"but the format holds only {str(weight.format.element).removeprefix('torch.')}"
            )
        self._add_target(layer, _scheme_of(weight))
        self.caps.add(None if weight.input_scale_ub is None else weight.input_scale_ub.item())
        if len(self.caps) > 1:
            raise ValueError(
                f"save_model: {layer}.input_scale_ub differs from other layers', "
                "and the format holds one"
            )
        yield f"{layer}.weight", weight.codes
        yield f"{layer}.weight_scale", weight.scale if any(weight.format.block) else weight.scale[0]
        if weight.input_scale is not None:
            yield f"{layer}.input_scale", weight.input_scale

    def config_entries(self, is_an_embedder: bool) -> dict[str, Any]:
        # Compressed-tensors widens weights in a hook, which sentence-transformers' calls pass by.
        widening = {"dequantize": True} if is_an_embedder and len(self.layers) == 1 else {}
        entries: dict[str, Any] = {CAP_KEY: next(iter(self.caps), None), FLOATS_KEY: self.floats}
        entries["quantization_config"] = self.as_config() | widening if self.layers else None
        return {key: value for key, value in entries.items() if value}

    def as_config(self) -> dict[str, Any]:
        schemes = sorted(self.layers, key=lambda scheme: -len(self.layers[scheme]))
        groups = {
            f"group_{index}": {"targets": list(self.layers[scheme]) if index else ["Linear"]}
            | json.loads(scheme)
            for index, scheme in enumerate(schemes)
        }
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": list(dict.fromkeys(self.ignored)),
        }
