"""A linear layer with FP8 weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from genai_ops import _core
from genai_ops._dtypes import FLOAT_DTYPES, FP8_DTYPES
from genai_ops._eager import are_unobserved
from genai_ops._registry import ops
from genai_ops.nn._packing import Packing, best_packing, pack, unpack
from genai_ops.nn._recipes import check_recipe, quantize_weight, scale_shape


def check_convertible(caller: str, name: str, linear: nn.Module) -> None:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"{caller}: {name} must be a torch.nn.Linear, not {type(linear).__name__}")
    weight = linear.weight.detach()
    if weight.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{caller}: {name}.weight has dtype {weight.dtype}, but must be one of {FLOAT_DTYPES}"
        )
    if not weight.is_meta and weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{caller}: {name}.weight holds NaN or infinity, so it has no FP8 scale")


class Fp8Linear(nn.Module):
    """`nn.Linear` for inference, with an FP8 weight.

    | recipe        | a weight scale for each | the input is quantized by |
    | "rowwise"     | output feature          | row                       |
    | "weight-only" | output feature          | nothing: it is bf16       |
    | "groupwise"   | block of 128 × 128      | run of 128 in a row       |
    | "tensorwise"  | weight                  | call                      |

    The output has the input's dtype: bf16, fp16 or fp32.

    Make one with `from_float`, or construct one and load a state dict. That holds `weight`
    (FP8 [N, K]), `weight_scale` (fp32, 2-D) and `bias`. `dtype` is the bias's.
    """

    packed_weight: Tensor
    weight_scale: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
    ) -> None:
        super().__init__()
        check_recipe("Fp8Linear", recipe)
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if size < 0:
                raise ValueError(f"Fp8Linear: {name} is {size}, but must not be negative")
        self.in_features, self.out_features, self.recipe = in_features, out_features, recipe
        weight = torch.zeros(out_features, in_features, dtype=torch.float8_e4m3fn, device=device)
        self.register_buffer("packed_weight", None, persistent=False)
        self._hold(weight)
        ones = weight.new_ones(scale_shape(recipe, out_features, in_features), dtype=torch.float32)
        self.register_buffer("weight_scale", ones)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_float(cls, linear: nn.Linear, recipe: str = "rowwise") -> Fp8Linear:
        """Quantize a linear layer, which is left as it was."""
        check_convertible("Fp8Linear.from_float", "linear", linear)
        out_features, in_features = linear.weight.shape
        layer = cls(in_features, out_features, bias=False, device="meta", recipe=recipe)
        weight, layer.weight_scale = quantize_weight(recipe, linear.weight.detach())
        layer._hold(weight)
        if linear.bias is not None:
            layer.bias = nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    @property
    def weight(self) -> Tensor:
        """An unpacked copy of the FP8 weight. To change the weight, load a state dict."""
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
        weight, scale = self._buffers["packed_weight"], self._buffers["weight_scale"]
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
            if tensor is not self.packed_weight and tensor is not self.weight_scale:
                return fn(tensor)
            # An empty stand-in shows what `fn` does, without widening the weight to find out.
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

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
        for key in (prefix + "weight_scale", prefix + "bias"):
            if key in destination and not keep_vars:
                destination[key] = destination[key].clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        weight, scale = rest.pop(prefix + "weight", None), rest.get(prefix + "weight_scale")
        if self.recipe == "tensorwise" and isinstance(scale, Tensor) and scale.numel() == 1:
            scale = rest[prefix + "weight_scale"] = scale.reshape(1, 1)
        if problem := self._loading_problem(prefix, weight, scale):
            error_msgs.append(problem)
            return
        if weight is None:
            missing_keys.append(prefix + "weight")
        else:
            self._load_weight(weight, local_metadata.get("assign_to_params_buffers", False))
            rest[prefix + "weight_scale"] = rest[prefix + "weight_scale"].float()
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(self, weight: Tensor, assign: bool) -> None:
        """Whatever shares this layer's tensors sees new codes and new scales, or neither."""
        if assign:
            self._hold(weight)
        elif weight.dtype == self._weight_dtype:
            self.packed_weight.copy_(pack(weight, self._packing))
        else:
            self._hold(weight.to(self.packed_weight.device))
            self.weight_scale = self.weight_scale.clone()

    def _loading_problem(self, prefix: str, weight: Any, scale: Any) -> str | None:
        """Codes mean nothing without their own scales, so both load or neither does."""
        if weight is None and scale is None:
            return None
        if isinstance(weight, Tensor) and weight.dtype not in FP8_DTYPES:
            return (
                f"{prefix}weight has dtype {weight.dtype}, but Fp8Linear needs FP8; "
                "load float weights before quantizing"
            )
        if isinstance(scale, Tensor) and not scale.is_floating_point():
            return f"{prefix}weight_scale has dtype {scale.dtype}, but must be a float type"
        sizes = (self.out_features, self.in_features)
        for name, tensor, wanted in (
            ("weight", weight, sizes),
            ("weight_scale", scale, scale_shape(self.recipe, *sizes)),
        ):
            if not isinstance(tensor, Tensor):
                return f"{prefix}{name} is missing; weight and weight_scale load only together"
            if tensor.shape != wanted:
                return (
                    f"{prefix}{name} has shape {list(tensor.shape)}, but must be {list(wanted)} "
                    f"in this {self.recipe} layer"
                )
        return None

    def __getstate__(self) -> dict[str, Any]:
        # The codes go as bytes because plain pickle cannot read FP8 tensors back.
        state = nn.Module.__getstate__(self)
        state["_buffers"] = {**self._buffers, "packed_weight": None}
        state["plain_weight"] = (self.weight.view(torch.uint8), self._weight_dtype)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        codes, dtype = state.pop("plain_weight")
        nn.Module.__setstate__(self, state)
        self._hold(codes.view(dtype))
