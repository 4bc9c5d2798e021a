"""The usual arguments of the 4-bit and MX ops for (M, N, K), as meta tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from genai_ops.ops.blocked_scales import TILE_ROWS, padded_shape
from genai_ops.ops.int4_weights import TABLE_ENTRIES
from genai_ops.ops.microscaled_quantize import MX_BLOCK
from genai_ops.ops.registry import FUNCTIONS

INT4_GROUP = 128
"""If it divides K. Otherwise the largest power of two that does."""
INT4_GEMMS = tuple(name for name in FUNCTIONS if "i4bf16" in name)
MX_GEMMS = tuple(name for name in FUNCTIONS if name.startswith(("f4f4", "mx8")))
QUANTIZERS = (
    "triton_quantize_mx4",
    "triton_quantize_mx4_unpack",
    "quantize_mx4_stacked",
    "triton_quantize_nvfp4",
    "nvfp4_quantize_stacked",
    "to_mxfp8",
)
OPS = (*INT4_GEMMS, *MX_GEMMS, *QUANTIZERS)
_BF16, _E4M3, _U8 = torch.bfloat16, torch.float8_e4m3fn, torch.uint8


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _int4(op: str, m: int, n: int, k: int, groups: int, fp8: torch.dtype) -> dict[str, Tensor]:
    x = (*[groups] * op.endswith("batched"), m, k)
    stack, count = [groups] * op.endswith(("batched", "grouped")), k // math.gcd(k, INT4_GROUP)
    w, scale = _empty(*stack, n, k // 2, dtype=torch.int8), _empty(*stack, count, n, dtype=_BF16)
    known = {"X": _empty(*x, dtype=_BF16), "XQ": _empty(*x, dtype=fp8), "x_scale": _empty(m)}
    known |= dict.fromkeys(("W", "WQ"), w)
    known |= dict.fromkeys(("w_scale", "w_zp", "w_scale_group", "w_zero_group"), scale)
    if op.startswith("f8i4bf16_shuffled"):
        known["w_scale"] = _empty(*stack, n)
        known["w_scale_group"] = _empty(*stack, count, TABLE_ENTRIES, n, dtype=_E4M3)
    return known


def _microscaled(op: str, m: int, n: int, k: int, groups: int) -> dict[str, Tensor]:
    def codes(*rows: int, is_fp8: bool) -> Tensor:
        return _empty(*rows, k, dtype=_E4M3) if is_fp8 else _empty(*rows, k // 2, dtype=_U8)

    stack = [groups] * ("grouped" in op)
    w, (w_rows, columns) = codes(*stack, n, is_fp8="mx8mx8" in op), padded_shape(n, k // MX_BLOCK)
    x_rows = m + (TILE_ROWS - 1) * groups if stack else padded_shape(m, columns)[0]
    return {
        "XQ": codes(m, is_fp8=op.startswith("mx8")),
        "WQ": w.mT if op.endswith("_mm") else w,
        "x_scale": _empty(x_rows * columns, dtype=_U8),
        "w_scale": _empty(*stack, w_rows * columns, dtype=_U8),
    }


def usual_arguments(
    op: str, m: int, n: int, k: int, groups: int, fp8: torch.dtype
) -> dict[str, Any]:
    """By name, with more than the op takes."""
    counts = dict.fromkeys(("M_sizes", "m_sizes", "offsets"), _empty(groups, dtype=torch.int32))
    if op in QUANTIZERS:
        inputs = dict.fromkeys(("x", "input", "data_hp"), _empty(m, k, dtype=_BF16))
        return counts | inputs | {"global_scale": _empty(groups if "stacked" in op else 1)}
    unit = 2 if op in INT4_GEMMS else MX_BLOCK
    if k % unit:
        raise ValueError(f"explain: K is {k}, but {op} needs a multiple of {unit}")
    if op in INT4_GEMMS:
        return counts | _int4(op, m, n, k, groups, fp8)
    return counts | _microscaled(op, m, n, k, groups)
