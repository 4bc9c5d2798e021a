"""Prints the table of which op and format runs on which back end, and how that was checked.

Each back end's folder has a support.toml, with a table for each column:

    title     the column's heading
    backend   the back end on which the tests confirm what the column says
    usually   one of LEVELS, for every kind of kernel that is not listed
    LEVEL     the kinds of kernel that have this level instead
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from genai_ops.ops.registry import FUNCTIONS
from genai_ops.tbe import SparseType
from genai_ops.weights.recipes import FORMATS
from tools.rows import ROOT, TableError, read_toml

LEVELS = ("hardware", "emulated", "simulated", "smoke test", "compiled", "no")
_KINDS_BY_MODULE = {
    "gemm": "gemm",
    "grouped": "gemm",
    "int4": "mixed_gemm",
    "int4_weights": "mixed_gemm",
    "microscaled": "mixed_gemm",
    "quantize": "quantize",
    "activation": "quantize",
    "routing": "routing",
    "bucketize": "bucketize",
}
# By how an op's name starts: the input's format, and then the weight's.
_FORMATS = {
    "f8f8": "FP8 × FP8",
    "i8i8": "INT8 × INT8",
    "bf16bf16": "BF16 × BF16",
    "bf16f8": "BF16 × FP8",
    "bf16i4": "BF16 × INT4",
    "f8i4": "FP8 × INT4",
    "f4f4": "MXFP4 or NVFP4, both",
    "mx8mx4": "MXFP8 × MXFP4",
    "mx8mx8": "MXFP8 × MXFP8",
    "(de)?quantize_fp8|silu_mul_quant|get_fp8": "FP8",
    "preshuffle_i4": "INT4",
    ".*bucketize": "indices",
    "": "floats",
}


class Row(NamedTuple):
    kind: str
    names: list[str]
    format: str
    example: str
    """The declared name of an op that runs its kernels."""


def columns() -> list[dict[str, Any]]:
    found = []
    kinds = {row.kind for row in rows()}
    for folder in ("cpu_ops", "ck_ops", "cutlass_ops"):
        for name, column in read_toml(path := ROOT / folder / "support.toml").items():
            exceptions = column.keys() - {"title", "backend", "usually"}
            unknown = {column["usually"], *exceptions} - set(LEVELS)
            if unknown := unknown or {kind for each in exceptions for kind in column[each]} - kinds:
                raise TableError(f"{path}: {name} has {min(unknown)!r}, which is no level or kind")
            found.append(column)
    return found


def level(column: dict[str, Any], kind: str) -> str:
    return next((each for each in LEVELS if kind in column.get(each, ())), column["usually"])


def _layers() -> Iterator[Row]:
    by_kind = defaultdict(list)
    for recipe, row in FORMATS.items():
        kind = "mixed_gemm" if row.is_mixed else "gemm" if row.is_fp8 else "int8_layer"
        by_kind[kind].append(recipe)
    for kind, recipes in by_kind.items():
        example = "_mixed_linear" if kind == "mixed_gemm" else "_quantized_linear"
        yield Row(kind, ["QuantizedLinear"], ", ".join(recipes), example)
    yield Row("moe", ["fused_moe", "QuantizedExperts"], "every recipe, and BF16", "_fused_moe")
    yield Row("fused_block", ["accelerate"], "every recipe", "_block_output")
    tables = ", ".join(each.name for each in SparseType)
    yield Row("tbe", ["tbe"], tables, "_tbe_lookup")
    quantizers = ["to_mxfp8", "triton_quantize_mx4", "triton_quantize_nvfp4"]
    yield Row("microscale", quantizers, "MXFP8, MXFP4, NVFP4", "_microscale")


def rows() -> list[Row]:
    groups = defaultdict(list)
    for name, function in FUNCTIONS.items():
        module = function.__module__.rpartition(".")[2]
        label = next(each for start, each in _FORMATS.items() if re.match(start, name))
        groups[_KINDS_BY_MODULE[module], label].append(name)
    ops = (Row(kind, names, label, names[0]) for (kind, label), names in groups.items())
    return [*_layers(), *sorted(ops, key=lambda row: [*_KINDS_BY_MODULE.values()].index(row.kind))]


def table() -> str:
    every = columns()
    lines = [["ops", "format", *(each["title"] for each in every)], ["---"] * (2 + len(every))]
    for row in rows():
        names = ", ".join(f"`{name}`" for name in row.names)
        lines.append([names, row.format, *(level(each, row.kind) for each in every)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    print(table())
