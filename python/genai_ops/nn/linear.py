"""A linear layer with FP8 weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops import _core
from genai_ops._dtypes import FLOAT_DTYPES, FP8_DTYPES
from genai_ops._eager import are_unobserved
from genai_ops._loading import (
    after_the_hooks,
    check_tensor,
    is_strict,
    require_own_memory,
    writing_to,
)
from genai_ops._registry import ops
from genai_ops._tensors import require_dense
from genai_ops.nn._packing import Packing, best_packing, pack, unpack, without_casting
from genai_ops.nn._recipes import (
    BLOCK,
    INPUT_SCALES,
    Fp8Weight,
    check_recipe,
    quantize_input,
    quantize_weight,
    scale_shape,
)


def check_convertible(caller: str, name: str, linear: nn.Module) -> None:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"{caller}: {name} must be a torch.nn.Linear, not {type(linear).__name__}")
    check_weight(caller, f"{name}.weight", linear.weight.detach())
    require_own_memory(caller, linear, f"{name}.")


def check_weight(caller: str, name: str, weight: Tensor) -> None:
    require_dense(caller, name, weight)
    if weight.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{caller}: {name} has dtype {weight.dtype}, but must be one of {FLOAT_DTYPES}"
        )
    if not weight.is_meta and weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{caller}: {name} holds NaN or infinity, so it has no FP8 scale")


class Fp8Linear(nn.Module):
    """`nn.Linear` for inference, with an FP8 weight.

    | recipe        | a weight scale for each | the input is quantized by |
    | "rowwise"     | output feature          | row                       |
    | "weight-only" | output feature          | nothing: it is bf16       |
    | "groupwise"   | block of 128 × 128      | run of 128 in a row       |
    | "tensorwise"  | weight                  | call                      |

    The output has the input's dtype: bf16, fp16 or fp32.

    Make one with `from_float`, or construct one and load a state dict. That holds `weight`
    (FP8 [N, K]), `weight_scale` (fp32, 2-D) and `bias`. `dtype` is the bias's. It may also hold
    `input_scale`, a fixed scale for the input, or `input_scale_ub`, a cap on its magnitude.
    """

    packed_weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    input_scale_ub: Tensor | None
    bias: nn.Parameter | None
    block_size = BLOCK

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
        block_size: tuple[int, int] = BLOCK,
    ) -> None:
        super().__init__()
        check_recipe("Fp8Linear", recipe)
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if size < 0:
                raise ValueError(f"Fp8Linear: {name} is {size}, but must not be negative")
        if len(block_size) != 2 or min(block_size) < 1 or block_size[1] % _core.PACK_DEPTH:
            raise ValueError(
                f"Fp8Linear: block_size is {block_size}, but must be a block's N and K, "
                f"with K a multiple of {_core.PACK_DEPTH}"
            )
        self.in_features, self.out_features, self.recipe = in_features, out_features, recipe
        self.block_size = (block_size[0], block_size[1])
        weight = torch.zeros(out_features, in_features, dtype=torch.float8_e4m3fn, device=device)
        self.register_buffer("packed_weight", None, persistent=False)
        self._hold(weight)
        self.register_buffer(
            "weight_scale", weight.new_ones(self._scale_shape, dtype=torch.float32)
        )
        for name in INPUT_SCALES:
            self.register_buffer(name, None)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_float(cls, linear: nn.Linear, recipe: str = "rowwise") -> Fp8Linear:
        """Quantize a linear layer, which is left as it was."""
        check_convertible("Fp8Linear.from_float", "linear", linear)
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls._holding(quantize_weight(recipe, linear.weight.detach()), bias).train(
            linear.training
        )

    @classmethod
    def _holding(cls, weight: Fp8Weight, bias: Tensor | None) -> Fp8Linear:
        out_features, in_features = weight.codes.shape
        layer = cls(
            in_features,
            out_features,
            False,
            "meta",
            recipe=weight.recipe,
            block_size=weight.block_size,
        )
        layer._hold(weight.codes)
        layer.weight_scale, layer.input_scale, layer.input_scale_ub = (
            weight.scale,
            weight.input_scale,
            weight.input_scale_ub,
        )
        layer.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        return layer

    def _held(self) -> Fp8Weight:
        return Fp8Weight(
            self.weight,
            self.weight_scale,
            self.recipe,
            self.block_size,
            self.input_scale,
            self.input_scale_ub,
        )

    @property
    def _scale_shape(self) -> tuple[int, int]:
        return scale_shape(self.recipe, self.out_features, self.in_features, self.block_size)

    @property
    def weight(self) -> Tensor:
        """An unpacked copy of the FP8 weight. To change the weight, load a state dict."""
        require_own_memory("Fp8Linear", self)
        return unpack(self.packed_weight, self._packing, self.out_features, self.in_features)

    @property
    def _packing(self) -> Packing:
        return Packing(self.packed_weight.dim() == 2, self._halved)

    @property
    def _weight_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self._halved else self.packed_weight.dtype

    def _hold(self, weight: Tensor) -> None:
        """Packs a plain weight for its device's back end."""
        packing = best_packing(weight.device, weight.dtype)
        self.packed_weight, self._halved = pack(weight, packing), packing.halved

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ takes about a microsecond for each tensor, which shows in decoding.
        buffers = self._buffers
        if (
            buffers["input_scale"] is not None
            or buffers["input_scale_ub"] is not None
            or self.block_size != BLOCK
        ):
            y = self._multiply(*self._quantize(self._rows_of(input)), self.bias, input.dtype)
            return y.reshape(*input.shape[:-1], self.out_features)
        weight, scale = buffers["packed_weight"], buffers["weight_scale"]
        direct = type(weight) is Tensor and are_unobserved(input)
        return (_core._packed_linear if direct else ops._packed_linear.default)(
            input,
            weight,
            scale,
            self.bias,
            self.out_features,
            self.in_features,
            self.recipe,
            self._halved,
        )

    def _rows_of(self, input: Tensor) -> Tensor:
        require_dense("Fp8Linear", "input", input)
        for name in INPUT_SCALES:
            if (scale := self._buffers[name]) is not None:
                require_dense("Fp8Linear", name, scale)
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(
                f"Fp8Linear: input has shape {list(input.shape)}, "
                f"but must be [..., {self.in_features}]"
            )
        return input.flatten(0, -2) if input.dim() > 1 else input[None]

    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return quantize_input(
            x, self.recipe, self.block_size[1], self.input_scale, self.input_scale_ub, self._halved
        )

    def _multiply(
        self, xq: Tensor, x_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        n, k = self.out_features, self.in_features
        blocks = self.block_size if self.recipe == "groupwise" else (1, max(k, 1))
        scale = self.weight_scale if self.recipe == "groupwise" else self.weight_scale.expand(n, 1)
        return ops._packed_gemm.default(
            xq, self.packed_weight, x_scale, scale, bias, n, k, *blocks, dtype, self._halved
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, recipe={self.recipe!r}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Fp8Linear:
        """`.to()`, `.half()` and the like move everything, but cast only the bias.

        The weight is then packed anew, if its back end wants it otherwise.
        """

        def keeping_quantized_dtypes(tensor: Tensor) -> Tensor:
            is_ours = any(tensor is buffer for buffer in self._buffers.values())
            return without_casting(fn, tensor) if is_ours else fn(tensor)

        nn.Module._apply(self, keeping_quantized_dtypes, recurse)
        self.packed_weight = self.packed_weight.contiguous()  # Undoes channels_last.
        if self._packing != best_packing(self.packed_weight.device, self._weight_dtype):
            self._hold(self.weight)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        # The weight is a copy, so all are: a later load must not change half of a saved state.
        destination[prefix + "weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in (prefix + name for name in ("weight_scale", "bias", *INPUT_SCALES)):
            if key in destination and not keep_vars:
                destination[key] = destination[key].clone()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        with after_the_hooks(self, *arguments):
            self._load(*arguments)

    def _load(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        assign, keys = local_metadata.get("assign_to_params_buffers", False), self._keys
        try:
            given = self._checked(state_dict, prefix, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))
            return
        missing = [prefix + key for key in keys if key not in given]
        if missing and is_strict():
            missing_keys += missing
            unexpected_keys += [
                key
                for key in state_dict
                if key.startswith(prefix) and key[len(prefix) :] not in {*keys, *given}
            ]
            return
        with writing_to(self):
            if (weight := given.pop("weight", None)) is None:
                missing_keys.append(prefix + "weight")
            else:
                self._load_weight(weight, assign)
            for name in given.keys() - keys:
                setattr(self, name, given[name].to(self.packed_weight.device, copy=True))
            rest = {key: value for key, value in state_dict.items() if key != prefix + "weight"}
            rest |= {prefix + name: value for name, value in given.items()}
            super()._load_from_state_dict(
                rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )

    @property
    def _keys(self) -> list[str]:
        """Of its state dict."""
        others = ("weight_scale", "bias", *INPUT_SCALES)
        return ["weight", *(name for name in others if getattr(self, name) is not None)]

    def _load_weight(self, weight: Tensor, assign: bool) -> None:
        """Whatever shares this layer's tensors sees new codes and new scales, or neither."""
        if assign:
            self._hold(weight)
        elif weight.dtype == self._weight_dtype:
            self.packed_weight.copy_(pack(weight, self._packing))
        else:
            self._hold(weight.to(self.packed_weight.device))
            self.weight_scale = self.weight_scale.clone()

    def _checked(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> dict[str, Tensor]:
        """The tensors to load, by name, in forms whose copying cannot fail."""
        shapes: dict[str, tuple[int, ...]] = {
            "weight": (self.out_features, self.in_features),
            "weight_scale": self._scale_shape,
            "bias": (self.out_features,),
            **dict.fromkeys(INPUT_SCALES, (1,)),
        }
        # A new weight may bring input scales that the layer did not have.
        adopts = self.recipe != "weight-only" and prefix + "weight" in state_dict
        names = dict.fromkeys([*self._keys, *(INPUT_SCALES if adopts else ())])
        given = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        for name, other in (("weight", "weight_scale"), ("weight_scale", "weight")):
            if other in given and name not in given:  # Codes mean nothing without their scales.
                raise ValueError(
                    f"{prefix}{name} is missing; weight and weight_scale load only together"
                )
        if isinstance(weight := given.get("weight"), Tensor) and weight.dtype not in FP8_DTYPES:
            raise TypeError(
                f"{prefix}weight has dtype {weight.dtype}, but Fp8Linear needs FP8; "
                "load float weights before quantizing"
            )
        if not assign:
            require_own_memory("", self, prefix)
        for name, value in given.items():
            is_scale, shape = "scale" in name, shapes[name]
            is_one_value = isinstance(value, Tensor) and value.numel() == math.prod(shape) == 1
            any_shape = value.shape if is_scale and is_one_value else shape
            is_float = is_scale or (name == "bias" and assign)
            check_tensor(prefix + name, value, any_shape, self.packed_weight, assign, is_float)
            if is_scale:
                given[name] = value.to(torch.float32, copy=not assign).reshape(shape)
            elif name == "bias" and not assign:
                given[name] = value.to(self.bias, copy=True)
            if assign and name != "weight":  # A later load could not write to an expanded one.
                given[name] = given[name].contiguous()
        return given

    def __getstate__(self) -> dict[str, Any]:
        # The codes go as bytes because plain pickle cannot read FP8 tensors back.
        state = nn.Module.__getstate__(self)
        state["_buffers"] = {**self._buffers, "packed_weight": None}
        state["plain_weight"] = (self.weight.view(torch.uint8), self._weight_dtype)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        codes, dtype = state.pop("plain_weight")
        state["_buffers"] = dict.fromkeys(INPUT_SCALES) | state["_buffers"]
        nn.Module.__setstate__(self, state)
        self._hold(codes.view(dtype))
