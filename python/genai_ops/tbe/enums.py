"""FBGEMM's enums, with its members and values."""

import enum
from typing import Any, TypeVar

import torch

Member = TypeVar("Member", bound=enum.Enum)


class SparseType(enum.Enum):
    # In the order of `as_int`.
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    FP8 = "fp8"

    def __str__(self) -> str:
        return self.value

    def as_int(self) -> int:
        return list(SparseType).index(self)

    @staticmethod
    def from_int(number: int) -> "SparseType":
        if not 0 <= number < len(SparseType):
            raise ValueError(f"SparseType.from_int: number is {number}, but must be from 0 to 6")
        return list(SparseType)[number]

    def bit_rate(self) -> int:
        return int(self.value.lstrip("bfpint"))

    def is_float(self) -> bool:
        return not self.value.startswith("int")

    def as_dtype(self) -> torch.dtype:
        """uint8, for the types that are held as bytes."""
        floats = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
        return floats.get(self.value, torch.uint8)


class PoolingMode(enum.IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2
    """No bags: one row of the result for each index."""


class BoundsCheckMode(enum.IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3


class EmbeddingLocation(enum.IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3


def member(kind: type[Member], given: Any, argument: str) -> Member:
    """Ours for one of ours, for FBGEMM's of the same enum, or for a value."""
    if isinstance(given, enum.Enum):
        # FBGEMM's V2_ bounds modes only pick another kernel.
        name = given.name.removeprefix("V2_") if type(given).__name__ == kind.__name__ else ""
        found = kind.__members__.get(name)
        shown = f"{type(given).__name__}.{given.name}"
    else:
        found = next(
            (each for each in kind if type(given) in (int, str) and each.value == given), None
        )
        shown = repr(given)
    if found is None:
        raise ValueError(
            f"{argument} is {shown}, but must be a {kind.__name__}: {', '.join(kind.__members__)}"
        )
    return found
