"""A 4-bit or MX weight as each writer stores it. Reading one only rearranges its bytes."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from genai_ops.checkpoints import words
from genai_ops.checkpoints.weights import StoredWeight
from genai_ops.checkpoints.words import PER_WORD
from genai_ops.ops.codes import joined_nibbles, scale_values, split_nibbles
from genai_ops.weights.recipes import FORMATS, QuantizedWeight
from genai_ops.weights.shares import Share

_FLOATS = ("BF16", "F16", "F32")
_SCALE_DTYPES = {torch.uint8: ("U8", "F8_E8M0"), torch.float8_e4m3fn: ("F8_E4M3",)}
_ONE_VALUE = ((1,), (), (1, 1))
_PACKED_NAMES = ("qweight", "weight_packed")


def as_a_float_weight(stored: str) -> str:
    """The name that a tensor of packed codes had before it was quantized. Others keep theirs."""
    layer, _, part = stored.rpartition(".")
    return f"{layer}.weight" if part in _PACKED_NAMES else stored


@dataclass
class StoredMixedWeight(StoredWeight):
    """Making one checks the names and shapes, and reads nothing. A subclass is one layout."""

    is_transposed: bool = False
    """Whether the model holds the float weight as [K, N]. Codes are always for [N, K]."""
    has_bias: bool = True
    """Whether the model's layer has one."""

    def __post_init__(self) -> None:
        self.recipe, self.input_scale, self._names = self.scheme.kind, "", list[str]()
        self._row = FORMATS[self.recipe]
        self._g_idx = self._zeros = ""
        self.n, self.k = self._find_codes()
        self._group = self.scheme.block[1] or self.k
        self._groups = -(-self.k // self._group)
        self.block = math.gcd(self._group, self.k)
        """Smaller than a group if the last one is partial. Each scale is then repeated."""
        self._find_the_rest()

    def _find_codes(self) -> tuple[int, int]:
        """Sets `codes`, and gives N and K."""
        raise NotImplementedError

    def _find_the_rest(self) -> None:
        raise NotImplementedError

    def _read(self) -> QuantizedWeight:
        """With a scale for each group, and columns as they are stored."""
        raise NotImplementedError

    @property
    def names(self) -> list[str]:
        return [*self._names, *self.unused_input_scales]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.k, self.n) if self.is_transposed else (self.n, self.k)

    def _has(self, part: str) -> bool:
        return f"{self.layer}.{part}" in self.tensors.entries

    def _take_codes(self, part: str, dtype: str) -> tuple[int, ...]:
        """Gives their shape as it is stored."""
        if not self._has(part):
            found = next(filter(self._has, (*_PACKED_NAMES, "weight")))
            raise self.tensors.error(
                f"{self.layer}.{found}", f"is there, but config.json's scheme calls for {part}"
            )
        self.codes = self._take(part, (dtype,))
        if len(shape := self.tensors.entries[self.codes].shape) != 2 or 0 in shape:
            raise self.tensors.error(self.codes, f"has shape {list(shape)}, but must be a matrix")
        return shape

    def _take(self, part: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> str:
        if not self._has(part):
            raise self.tensors.error(
                self.codes, f"is quantized, but {self.layer}.{part} is missing"
            )
        entry = self.tensors.entries[name := f"{self.layer}.{part}"]
        if entry.dtype not in dtypes:
            raise self.tensors.error(
                name, f"has dtype {entry.dtype}, but {self.recipe} needs {' or '.join(dtypes)}"
            )
        if shapes and entry.shape not in shapes:
            raise self.tensors.error(
                name,
                f"has shape {list(entry.shape)}, but a weight of {[self.n, self.k]} "
                f"in groups of {self._group} needs {list(shapes[0])}",
            )
        self._names.append(name)
        return name

    def _take_g_idx(self, part: str) -> None:
        if self._has(part) or self.scheme.is_reordered:
            self._g_idx = self._take(part, ("I32", "I64"), (self.k,))

    def _read_scale(self) -> Tensor:
        scale = self.tensors.read(self.scale)
        scale = scale.view(torch.uint8) if self._row.scale == torch.uint8 else scale
        values = scale_values(scale)
        if not (is_good := values.isfinite() & ((values >= 0) | self._row.is_integer)).all():
            raise self.tensors.error(
                self.scale, f"holds {values[~is_good][0].item()}, which is no scale"
            )
        return scale

    def _read_order(self) -> Tensor | None:
        """The input features, sorted by their group. None if they are so already."""
        if not self._g_idx:
            return None
        g_idx, plain = self.tensors.read(self._g_idx).long(), torch.arange(self.k) // self._group
        is_unset = not self.scheme.is_reordered and (g_idx == -1).all()  # By compressed-tensors.
        if is_unset or torch.equal(g_idx, plain):
            return None
        groups, order = g_idx.sort(stable=True)
        if not torch.equal(groups, plain):
            raise self.tensors.error(
                self._g_idx, f"does not put {self._group} input features in each group"
            )
        return order.int()

    def read(self, share: Share | None = None) -> QuantizedWeight:
        weight = self._read()
        if (order := self._read_order()) is not None:
            codes = joined_nibbles(split_nibbles(weight.codes).index_select(1, order))
            weight = weight._replace(codes=codes, order=order)
        if weight.zero_point is not None and not weight.zero_point.any():
            weight = weight._replace(zero_point=None)
        weight = weight._replace(block_size=(1, self._group)).in_blocks_of(self.block)
        if share is None:
            return weight
        return (share.T if self.is_transposed else share).of_a_weight(self.codes, weight)

    def _signed_codes(self, name: str) -> Tensor:
        """Of a tensor that has a byte for each."""
        values = self.tensors.read(name)
        if values.min() < -8 or values.max() > 7:
            raise self.tensors.error(
                name, "has values outside -8 to 7, but config.json says 4 bits"
            )
        return values


class _Awq(StoredMixedWeight):
    def _find_codes(self) -> tuple[int, int]:
        k, columns = self._take_codes("qweight", "I32")
        return columns * PER_WORD, k

    def _find_the_rest(self) -> None:
        self.scale = self._take("scales", _FLOATS, (self._groups, self.n))
        self._zeros = self._take("qzeros", ("I32",), (self._groups, -(-self.n // PER_WORD)))

    def _read(self) -> QuantizedWeight:
        values, zero_point = (
            words.signed_values(self.tensors.read(name), is_interleaved=True).T
            for name in (self.codes, self._zeros)
        )
        codes = joined_nibbles(values).contiguous()
        return QuantizedWeight(codes, self._read_scale().T, self.recipe, zero_point=zero_point)


class _Gptq(_Awq):
    """Its scales and zero points have AWQ's shapes."""

    def _find_codes(self) -> tuple[int, int]:
        rows, n = self._take_codes("qweight", "I32")
        return n, rows * PER_WORD

    def _find_the_rest(self) -> None:
        super()._find_the_rest()
        self._take_g_idx("g_idx")
        # AutoGPTQ gave every layer a bias, of zeros where the model has none.
        is_spare = self._has("bias") and not self.has_bias
        self._spare_bias = self._take("bias", _FLOATS) if is_spare else ""

    def _read(self) -> QuantizedWeight:
        if self._spare_bias and self.tensors.read(self._spare_bias).any():
            raise self.tensors.error(self._spare_bias, "is not zero, but the layer has no bias")
        codes = words.codes_of(self.tensors.read(self.codes).T)
        zero_point = self._read_zero_points()
        return QuantizedWeight(codes, self._read_scale().T, self.recipe, zero_point=zero_point)

    def _read_zero_points(self) -> Tensor:
        values = words.signed_values(self.tensors.read(self._zeros)).T[: self.n]
        is_v1 = self.scheme.layout == "gptq"
        if self.scheme.is_symmetric and (values == (0 if is_v1 else -1)).all():
            raise self.tensors.error(
                self._zeros,
                f"holds the zero points of checkpoint_format {'gptq_v2' if is_v1 else 'gptq'!r}, "
                f"but the config says {self.scheme.layout!r}",
            )
        if not is_v1:
            return values
        if (values == 7).any():
            warnings.warn(
                f"{self.tensors.shards[0].parent}: some qzeros hold 15, on which readers of GPTQ "
                "v1 disagree; it is read as a zero point of 0, as GPTQModel reads it",
                stacklevel=1,
            )
        return (values + 1).masked_fill_(values == 7, -8)


class _CompressedInt4(StoredMixedWeight):
    """With quantized inputs, compressed-tensors gives each code and zero point a byte."""

    def _find_codes(self) -> tuple[int, int]:
        self._is_packed = self.scheme.layout == "pack-quantized"
        if self._is_packed:
            n, columns = self._take_codes("weight_packed", "I32")
            return n, columns * PER_WORD
        n, k = self._take_codes("weight", "I8")
        if k % 2:
            raise self.tensors.error(self.codes, f"has {k} columns, but 4-bit codes go in pairs")
        return n, k

    def _find_the_rest(self) -> None:
        blocks = self.n, self._groups
        self.scale = self._take("weight_scale", _FLOATS, blocks)
        self._take_g_idx("weight_g_idx")
        self._sizes = self._has("weight_shape") and self._take("weight_shape", ("I64", "I32"), (2,))
        if self._has(part := "weight_zero_point") or not self.scheme.is_symmetric:
            is_bytes = (
                self._has(part) and self.tensors.entries[f"{self.layer}.{part}"].dtype == "I8"
            )
            shape = blocks if is_bytes else (-(-self.n // PER_WORD), self._groups)
            self._zeros = self._take(part, ("I32", "I8"), shape)

    def _read(self) -> QuantizedWeight:
        if self._sizes and (sizes := self.tensors.read(self._sizes).tolist()) != [self.n, self.k]:
            raise self.tensors.error(
                self._sizes, f"is {sizes}, but the codes are for {[self.n, self.k]}"
            )
        if self._is_packed:
            codes = words.codes_of(self.tensors.read(self.codes))
        else:
            codes = joined_nibbles(self._signed_codes(self.codes))
        zero_point = None
        if self._zeros and self.tensors.entries[self._zeros].dtype == "I8":
            zero_point = self._signed_codes(self._zeros)
        elif self._zeros:
            zero_point = words.signed_values(self.tensors.read(self._zeros).T).T[: self.n]
        return QuantizedWeight(codes, self._read_scale(), self.recipe, zero_point=zero_point)


class _Microscaled(StoredMixedWeight):
    """Every writer stores the codes and scales of MXFP4, NVFP4 and MXFP8 as a layer takes them."""

    def _find_codes(self) -> tuple[int, int]:
        part = "weight_packed" if self.scheme.layout.endswith("pack-quantized") else "weight"
        n, columns = self._take_codes(part, "U8" if self._row.bits == 4 else "F8_E4M3")
        return n, columns * 8 // self._row.bits

    def _find_the_rest(self) -> None:
        dtypes = _SCALE_DTYPES[self._row.scale]
        self.scale = self._take("weight_scale", dtypes, (self.n, self._groups))
        self._is_inverse = self.scheme.layout == "modelopt"
        part = "weight_scale_2" if self._is_inverse else "weight_global_scale"
        self._global = self._take(part, _FLOATS, *_ONE_VALUE) if self._row.tensor_scale else ""

    def _read(self) -> QuantizedWeight:
        global_scale = None
        if self._global:
            stored = self._values(self._global, may_be_zero=False).reshape(1)
            if not stored.reciprocal().isfinite():
                raise self.tensors.error(self._global, f"holds {stored.item()}, which is no scale")
            global_scale = stored.reciprocal() if self._is_inverse else stored
        codes, scale = self.tensors.read(self.codes), self._read_scale()
        return QuantizedWeight(codes, scale, self.recipe, global_scale=global_scale)


def reader_of(recipe: str, layout: str) -> type[StoredMixedWeight]:
    if not FORMATS[recipe].is_integer:
        return _Microscaled
    return {"gptq": _Gptq, "gptq_v2": _Gptq, "awq": _Awq}.get(layout, _CompressedInt4)
