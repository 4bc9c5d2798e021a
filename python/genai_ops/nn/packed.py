"""A module that holds one packed weight, and shows it plain in state dicts and pickles."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops.nn import mixed
from genai_ops.ops.fakes import count_blocks
from genai_ops.runtime import loading
from genai_ops.runtime.dtypes import FP8_DTYPES
from genai_ops.weights.packing import best_layout, pack, unpack, without_casting
from genai_ops.weights.recipes import BLOCK, INPUT_SCALES, PARTS, Format, QuantizedWeight, format_of

REFUSED = object()
"""In place of a weight in a state dict: the parent module has found a fault, so nothing loads."""


class PackedModule(nn.Module):
    packed_weight: Tensor
    input_scale: Tensor | None
    input_scale_ub: Tensor | None
    bias: nn.Parameter | None
    in_features: int
    out_features: int
    recipe: str
    block_size = BLOCK
    activations: str | None = None
    """With "int8", it multiplies a 4-bit weight in integers. None is the recipe's own."""
    _format: Format
    _stack: tuple[int, ...] = ()
    """The sizes before N and K: none, or the count of experts."""
    float_dtype: torch.dtype | None = None
    """That of the layer that this one replaced in a model, as casts have changed it since."""
    was_transposed = False
    """Whether that layer's weight was [K, N]."""

    @property
    def weight(self) -> Tensor:
        """An unpacked copy of the codes. To change the weight, load a state dict.

        The code around a layer that was swapped into a model expects floats. So when a parent
        module reads this while it runs, it gets the dequantized weight, with a warning.
        """
        if self.float_dtype is None:
            return self._codes()
        if not torch.compiler.is_compiling():
            if not (reader := self._reading_parent(inspect.currentframe())):
                return self._codes()
            warnings.warn(
                f"{reader} reads the weight of a quantized layer, which is slow, since each read "
                "dequantizes it; put the layer in skip",
                stacklevel=2,
            )
        weight = self.dequantize(self.float_dtype)
        return weight.T if self.was_transposed else weight

    @property
    def weight_scale(self) -> Any:
        """The buffer; or for a 4-bit or MX weight, whose scales are packed too, a plain copy."""
        if "packed_scale" in self._buffers:
            return mixed.plain_parts(self)["scale"]
        if "weight_scale" not in self._buffers:
            raise AttributeError("weight_scale")
        return self._buffers["weight_scale"]

    def _reading_parent(self, frame: FrameType | None) -> str:
        """Its class. Hooks, and code that also reads the scales, know that they get codes."""
        frame, owner = frame and frame.f_back, None
        if frame and "weight_scale" in frame.f_code.co_names:
            return ""
        while frame and frame.f_code is not nn.Module._call_impl.__code__:
            if frame.f_code.co_name == "forward":
                owner = frame.f_locals.get("self", owner)
            frame = frame.f_back
        is_parent = frame and isinstance(owner, nn.Module) and owner is not self
        return type(owner).__name__ if is_parent and self in owner.modules() else ""  # type: ignore[union-attr]

    def _codes(self) -> Tensor:
        loading.require_own_memory(self._name, self)
        row_bytes = self.in_features * self._format.bits // 8
        return unpack(self.packed_weight, self._layout, self.out_features, row_bytes)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that the codes and scales stand for."""
        return self._held().dequantize(dtype)

    @property
    def _name(self) -> str:
        return "Fp8Linear" if self._format.is_fp8 else "QuantizedLinear"

    def _held(self) -> QuantizedWeight:
        if self._format.is_mixed:
            parts = mixed.plain_parts(self)
            return QuantizedWeight(
                self._codes(), recipe=self.recipe, block_size=self.block_size, **parts
            )
        input_scales = self.input_scale, self.input_scale_ub
        return QuantizedWeight(
            self._codes(), self.weight_scale, self.recipe, self.block_size, *input_scales
        )

    def _hold_all(self, weight: QuantizedWeight) -> None:
        self._hold(weight.codes)
        if self._format.is_mixed:
            for name, buffer in mixed.buffers_of(weight).items():
                self.register_buffer(name, buffer, persistent=False)
        else:
            self.register_buffer("weight_scale", weight.scale)
        for name in INPUT_SCALES:
            self.register_buffer(name, getattr(weight, name))

    def _hold(self, weight: Tensor) -> None:
        """Packs a plain weight for its device's back end."""
        layout = best_layout(weight.device, weight.dtype, self.in_features, self._format)
        self.packed_weight, self._layout = pack(weight, layout), layout
        self._weight_dtype = weight.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> PackedModule:
        """`.to()`, `.half()` and the like move everything, but cast only the bias.

        The weight is then packed anew, if its back end wants it otherwise.
        """

        def keeping_quantized_dtypes(tensor: Tensor) -> Tensor:
            is_ours = any(tensor is buffer for buffer in self._buffers.values())
            return without_casting(fn, tensor) if is_ours else fn(tensor)

        if self.float_dtype is not None:
            self.float_dtype = fn(self.packed_weight.new_empty(0, dtype=self.float_dtype)).dtype
        nn.Module._apply(self, keeping_quantized_dtypes, recurse)
        self.packed_weight = self.packed_weight.contiguous()  # Undoes channels_last.
        device, k = self.packed_weight.device, self.in_features
        if self._layout != best_layout(device, self._weight_dtype, k, self._format):
            self._hold(self._codes())
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        # The weight is a copy, so all are: a later load must not change half of a saved state.
        copies = self._held().parts if self._format.is_mixed else {"weight": self._codes()}
        destination.update({prefix + name: copy for name, copy in copies.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in self._keys if name not in copies):
            if key in destination and not keep_vars:
                destination[key] = destination[key].clone()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        with loading.after_the_hooks(self, *arguments):
            self._load(*arguments)

    def _load(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        _, missing_keys, unexpected_keys, error_msgs = rest
        if state_dict.get(prefix + "weight") is REFUSED:
            return
        assign, keys = local_metadata.get("assign_to_params_buffers", False), self._keys
        try:
            given = self._checked(state_dict, prefix, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
            return
        missing = [prefix + key for key in keys if key not in given]
        if missing and loading.is_strict():
            missing_keys += missing
            unexpected_keys += [
                key
                for key in state_dict
                if key.startswith(prefix) and key[len(prefix) :] not in {*keys, *given}
            ]
            return
        with loading.writing_to(self):
            parts = [name for name in PARTS if name in given and name not in self._buffers]
            if "weight" in given:
                self._load_weight({name: given.pop(name) for name in parts}, assign)
            else:
                missing_keys += [
                    prefix + key for key in keys if key in PARTS.keys() - self._buffers.keys()
                ]
            for name in given.keys() - keys:
                setattr(self, name, given[name].to(self.packed_weight.device, copy=True))
            loaded = {prefix + name for name in parts}
            others = {key: value for key, value in state_dict.items() if key not in loaded}
            others |= {prefix + name: value for name, value in given.items()}
            super()._load_from_state_dict(others, prefix, local_metadata, *rest)

    @property
    def _keys(self) -> list[str]:
        """Of its state dict."""
        own = mixed.keys_of(self) if self._format.is_mixed else ["weight", "weight_scale"]
        return [
            *own,
            *(name for name in ("bias", *INPUT_SCALES) if getattr(self, name) is not None),
        ]

    def _load_weight(self, parts: dict[str, Tensor], assign: bool) -> None:
        """Whatever shares this layer's tensors sees new codes and new scales, or neither."""
        weight = parts["weight"]
        if self._format.is_mixed:
            device = (weight if assign else self.packed_weight).device
            fields: dict[str, Any] = {
                PARTS[name]: each.detach().to(device) for name, each in parts.items()
            }
            whole = QuantizedWeight(recipe=self.recipe, **fields)
            if assign:
                self._hold_all(whole)
            else:
                packed = {"packed_weight": pack(whole.codes, self._layout)}
                mixed.overwrite(self, mixed.buffers_of(whole) | packed)
        elif assign:
            self._hold(weight)
        elif weight.dtype == self._weight_dtype:
            self.packed_weight.copy_(pack(weight, self._layout))
        else:
            self._hold(weight.to(self.packed_weight.device))
            self._buffers["weight_scale"] = self.weight_scale.clone()

    def _checked(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> dict[str, Tensor]:
        """The tensors to load, by name, in forms whose copying cannot fail."""
        n, k, row = self.out_features, self.in_features, self._format
        shapes = {"weight": (n, k), "weight_scale": count_blocks(row.block, n, k), "bias": (n,)}
        # A new weight may bring input scales that the layer did not have.
        adopts = row.quantizes_input and prefix + "weight" in state_dict
        names = [*self._keys, *(INPUT_SCALES if adopts else ())]
        wanted = {
            name: (*self._stack * (name != "input_scale_ub"), *shapes.get(name, (1,)))
            for name in names
            if not (row.is_mixed and name in PARTS)
        }
        dtypes = FP8_DTYPES if row.is_fp8 and not self._stack else (row.element,)
        given = loading.checked_weight(self._name, self, state_dict, prefix, wanted, dtypes, assign)
        if row.is_mixed:
            given |= mixed.checked(self, state_dict, prefix, assign)
        if "bias" in given and not assign:
            given["bias"] = given["bias"].to(self.bias, copy=True)
        return given

    def __getstate__(self) -> dict[str, Any]:
        # The codes go as bytes because plain pickle cannot read FP8 tensors back.
        state = nn.Module.__getstate__(self)
        state["_buffers"] = {**self._buffers, "packed_weight": None}
        state["plain_weight"] = (self._codes().view(torch.uint8), self._weight_dtype)
        del state["_format"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        codes, dtype = state.pop("plain_weight")
        state["_buffers"] = dict.fromkeys(INPUT_SCALES) | state["_buffers"]
        nn.Module.__setstate__(self, state)
        self._format = format_of(self.recipe, self.block_size)
        self._hold(codes.view(dtype))
