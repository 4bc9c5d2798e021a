"""What a module's state dict holds.

| key | value |
|---|---|
| `format` | int64: the version, FP8's exponent bits and bias, each table's rows, dim and type |
| `tables.N` | uint8 [rows, bytes]: table N's rows, without padding |
| `index_remapping.N` | integers: table N's remapping, if it has one |
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from genai_ops.tbe.enums import SparseType
from genai_ops.tbe.layout import Table

VERSION = 1
_HOW_TO_MOVE = "ours.assign_embedding_weights(theirs.split_embedding_weights())"


def format_of(tables: list[Table], fp8: tuple[int, int]) -> list[int]:
    has_fp8 = any(table.type is SparseType.FP8 for table in tables)
    sizes = (number for table in tables for number in (table.rows, table.dim, table.type.as_int()))
    return [VERSION, *(fp8 if has_fp8 else (0, 0)), *sizes]


def is_fbgemms(state: Mapping[str, Any]) -> bool:
    return "D_offsets" in state or "weights_tys" in state


def keys_of(tables: list[Table]) -> list[str]:
    return ["format", *(f"tables.{i}" for i in range(len(tables)))]


def _described(numbers: list[int]) -> str:
    if len(numbers) < 3:
        return "nothing"
    names = {kind.as_int(): kind.name for kind in SparseType}
    return f"{numbers[0]} rows of {numbers[1]} in {names.get(numbers[2], numbers[2])}"


def check(state: Mapping[str, Any], prefix: str, tables: list[Table], fp8: tuple[int, int]) -> None:
    """Raises ValueError unless all of it can load. `state`'s keys have lost their prefix."""
    if is_fbgemms(state):
        raise ValueError(
            f"{prefix}D_offsets is from FBGEMM's module, whose state dict holds no weights; "
            f"move them with {_HOW_TO_MOVE}"
        )
    for key in keys_of(tables):
        if not isinstance(state.get(key), Tensor):
            raise ValueError(
                f"{prefix}{key} is missing; the format and the tables load only together"
            )
    if state["format"].is_meta:
        raise ValueError(f"{prefix}format is on the meta device, which holds no data")
    found, wanted = state["format"].flatten().tolist(), format_of(tables, fp8)
    if state["format"].dtype != torch.int64 or found[:1] != [VERSION]:
        raise ValueError(
            f"{prefix}format has version {found[:1]}, but this release reads {VERSION}"
        )
    for i in range(max(len(found), len(wanted)) // 3):
        theirs, ours = (numbers[3 * i + 3 : 3 * i + 6] for numbers in (found, wanted))
        if theirs != ours:
            raise ValueError(
                f"{prefix}tables.{i} holds {_described(theirs)}, "
                f"but this module has {_described(ours)}"
            )
    if found[1:3] != wanted[1:3]:
        raise ValueError(
            f"{prefix}format has FP8 exponent bits and bias {found[1:3]}, "
            f"but this module has {wanted[1:3]}"
        )
    for i, table in enumerate(tables):
        check_bytes(state[f"tables.{i}"], f"{prefix}tables.{i}", (table.rows, table.used_bytes))


def check_bytes(tensor: Any, argument: str, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.uint8 or tensor.shape != shape:
        found = (
            f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
        )
        raise ValueError(f"{argument} is {found}, but must be torch.uint8 {list(shape)}")
