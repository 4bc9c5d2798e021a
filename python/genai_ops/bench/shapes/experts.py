"""Whole mixture-of-experts layers, from AITER's tables for its fused MoE."""

import re
from collections.abc import Iterator

from genai_ops.bench.case import Shape
from genai_ops.bench.shapes import tables
from genai_ops.bench.shapes.entries import MoeEntry, ShapeError, size

COLUMNS = ("token", "inter_dim", "model_dim", "expert", "topk")
# The first that matches q_dtype_w and q_type gives the op.
_OPS = {
    r"(float|fp)4|e2m1": "fused_moe-mxfp4",
    r"int4|i4|u?int32": "fused_moe-int4",
    r"int8|i8": "fused_moe-int8",
    r"(float|fp)8.*1x32": "fused_moe-mxfp8",
    r"(float|fp)8.*x128": "fused_moe-groupwise",
    r"(float|fp)8|^ ": "fused_moe",
    r"(b?float|bf|fp)16": "fused_moe-bf16",
}


def _entry(row: dict[str, str]) -> MoeEntry:
    tokens, inner, width, experts, top_k = (size(row.get(name, ""), name) for name in COLUMNS)
    if top_k > experts:
        raise ShapeError(f"topk is {top_k}, but expert is only {experts}")
    types = f"{row.get('q_dtype_w', '')} {row.get('q_type', '')}".lower()
    if not (op := next((op for pattern, op in _OPS.items() if re.search(pattern, types)), "")):
        raise ShapeError(f"q_dtype_w is {row['q_dtype_w'][:40]!r}, which no recipe has")
    gate = row.get("use_g1u1") or "1"
    if not (flag := re.fullmatch(r"(?i)'?(?:(1|true)|0|false)(?:[.,]0+)?", gate)):
        raise ShapeError(f"use_g1u1 is {gate[:40]!r}, but must be 1 or 0")
    return MoeEntry(
        tables.label_of(row), Shape(tokens, inner, width), experts, top_k, bool(flag[1]), op
    )


def from_table(lines: list[str], first: int, delimiter: str) -> Iterator[MoeEntry]:
    for number, row in tables.named_rows(lines, first, delimiter, COLUMNS):
        try:
            yield _entry(row)
        except ShapeError as error:
            raise tables.at_line(number, error) from None
