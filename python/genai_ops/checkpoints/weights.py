"""One layer's quantized weight and its scales, from whichever shards hold them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from genai_ops.checkpoints.files import Tensors
from genai_ops.checkpoints.schemes import STORABLE, Scheme, kind_of
from genai_ops.ops.codes import E8M0_NAN
from genai_ops.ops.fakes import count_blocks
from genai_ops.ops.linear import per_element
from genai_ops.runtime.dtypes import FLOAT_DTYPES
from genai_ops.weights.recipes import QuantizedWeight, format_of, scale_shape
from genai_ops.weights.shares import Share

_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale", "act_scale", "qscale_act")


def scale_name(tensors: Tensors, layer: str, names: tuple[str, ...] = _WEIGHT_SCALES) -> str:
    return next((f"{layer}.{name}" for name in names if f"{layer}.{name}" in tensors.entries), "")


def read_share(tensors: Tensors, name: str, share: Share | None) -> Tensor:
    if share is None or share.runs == Share.whole(*tensors.entries[name].shape).runs:
        return tensors.read(name)
    return share.gather(partial(tensors.read, name))


@dataclass
class StoredWeight:
    """Making one checks the names and shapes, and reads nothing."""

    tensors: Tensors
    layer: str
    scheme: Scheme

    def __post_init__(self) -> None:
        entries, layer, scheme = self.tensors.entries, self.layer, self.scheme
        self.codes = f"{layer}.weight"
        self.scale = scale_name(self.tensors, layer)
        if not self.scale:
            names = " and ".join(f"{layer}.{name}" for name in _WEIGHT_SCALES[:2])
            raise self.tensors.error(self.codes, f"is quantized, but both {names} are missing")
        n, k = entries[self.codes].shape
        down, along = count_blocks(scheme.block, n, k)
        shapes = {
            "tensor": [(), (1,), (1, 1)],
            "row": [(n, 1), (n,)],
            "block": [(down, along), (down, 1, along, 1)],
        }
        shape = entries[self.scale].shape
        self.by = next((by for by in scheme.weights if shape in shapes[by]), "")
        if not self.by:
            wanted = " or ".join(str(list(shapes[by][0])) for by in scheme.weights)
            raise self.tensors.error(
                self.scale, f"has shape {list(shape)}, but a weight of {[n, k]} needs {wanted}"
            )
        self.recipe = self._closest_recipe()
        fixed = scale_name(self.tensors, layer, _INPUT_SCALES) or f"{layer}.{_INPUT_SCALES[0]}"
        self.input_scale = fixed if scheme.inputs == "fixed" else ""
        if self.input_scale and self.input_scale not in entries:
            raise self.tensors.error(
                self.codes, f"takes static inputs, but {self.input_scale} is missing"
            )
        if self.input_scale and (shape := entries[self.input_scale].shape) not in shapes["tensor"]:
            raise self.tensors.error(
                self.input_scale, f"has shape {list(shape)}, but must be one value"
            )
        self.zero_points = [
            name
            for of in ("weight", "input")
            if (name := f"{layer}.{of}_zero_point") in entries
            and name not in self.unused_input_scales
        ]

    def _closest_recipe(self) -> str:
        """One scale can stand for one in each row, and blocked layers always quantize inputs."""
        kind, inputs, is_blocked = self.scheme.kind, self.scheme.inputs, self.by == "block"
        is_per_tensor = self.by == "tensor" and inputs != "row"
        fitting = [
            name
            for name, row in STORABLE.items()
            if (kind_of(row), row.is_blocked) == (kind, is_blocked)
            and (row.block[0] or is_per_tensor)
            and (row.quantizes_input == bool(inputs) or is_blocked)
        ]
        if not fitting:
            given = f"{kind} scaled by {self.by}, with {'' if inputs else 'un'}quantized inputs"
            raise self.tensors.error(self.codes, f"is {given}, which no recipe runs")
        return min(fitting, key=lambda name: STORABLE[name].block[0] > 0)  # The fewest scales.

    @property
    def names(self) -> list[str]:
        used = filter(None, (self.codes, self.scale, self.input_scale, *self.zero_points))
        return [*used, *self.unused_input_scales]

    @property
    def unused_input_scales(self) -> list[str]:
        names = (f"{self.layer}.input_{part}" for part in ("scale", "global_scale", "zero_point"))
        return [
            each
            for each in names
            if self.scheme.drops_input_scales and each in self.tensors.entries
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the float weight that it stands for."""
        return self.tensors.entries[self.codes].shape

    def _values(self, name: str, may_be_zero: bool) -> Tensor:
        stored = self.tensors.read(name)
        if self.tensors.entries[name].dtype in ("F8_E8M0", "U8"):
            exponents = stored.view(torch.uint8)
            is_nan = exponents == E8M0_NAN
            stored = (2.0 ** (exponents.double() - 127)).masked_fill(is_nan, torch.nan)
        elif not stored.is_floating_point():
            raise self.tensors.error(name, f"has dtype {stored.dtype}, but must be a float or e8m0")
        values = stored.float()
        if not (is_good := values.isfinite() & (values >= 0 if may_be_zero else values > 0)).all():
            raise self.tensors.error(name, f"holds {values[~is_good][0].item()}, which is no scale")
        return values

    def read(self, share: Share | None = None) -> QuantizedWeight:
        for name in self.zero_points:
            if self.tensors.read(name).float().any():
                raise self.tensors.error(
                    name, "is not zero, and only symmetric quantization is supported"
                )
        scheme, recipe = self.scheme, self.recipe
        codes = read_share(self.tensors, self.codes, share)
        n, k = self.tensors.entries[self.codes].shape
        shape, row = scale_shape(recipe, n, k, scheme.block), format_of(recipe, scheme.block)
        scale = self._values(self.scale, True)
        scale = scale.reshape(shape if self.by == "block" else (-1, 1)).expand(shape).contiguous()
        if share:
            of_scales = share.of_the_scales(self.codes, row.block, (n, k))
            scale = of_scales.gather(scale.__getitem__).contiguous()
        if codes.dtype in FLOAT_DTYPES:  # The writer has chosen the scales, and left the rounding.
            largest, per_code = row.largest_code, per_element(scale, row.block, *codes.shape)
            codes = (codes.float() / per_code).nan_to_num(0).clamp(-largest, largest)
            codes = (codes if row.is_fp8 else codes.round()).to(row.element)
        fixed = self._values(self.input_scale, False).reshape(1) if self.input_scale else None
        cap = None if scheme.cap is None else scale.new_tensor([scheme.cap])
        return QuantizedWeight(codes, scale, recipe, scheme.block, fixed, cap)


def widened(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype)
