"""The ops. Importing a module declares its ops, and makes the public ones members of this one."""

from typing import TYPE_CHECKING

from genai_ops.ops import (
    activation,
    blocked_scales,
    bucketize,
    decoder,
    fnuz,
    fp4_dequantize,
    gemm,
    grouped,
    int4,
    int4_weights,
    linear,
    lookup,
    microscaled,
    microscaled_quantize,
    mixed_linear,
    quantize,
    routing,
)
from genai_ops.ops.registry import FUNCTIONS

if TYPE_CHECKING:
    from genai_ops.ops.activation import *
    from genai_ops.ops.blocked_scales import *
    from genai_ops.ops.bucketize import *
    from genai_ops.ops.fnuz import *
    from genai_ops.ops.fp4_dequantize import *
    from genai_ops.ops.gemm import *
    from genai_ops.ops.grouped import *
    from genai_ops.ops.int4 import *
    from genai_ops.ops.int4_weights import *
    from genai_ops.ops.microscaled import *
    from genai_ops.ops.microscaled_quantize import *
    from genai_ops.ops.quantize import *
    from genai_ops.ops.routing import *

# What is public besides the ops.
_OTHERS = {
    gemm: ("ck_preshuffle", "preshuffle_b_mfma"),
    fnuz: ("to_fnuz",),
    int4_weights: (
        "int4_row_quantize",
        "int4_row_quantize_zp",
        "pack_int4",
        "quantize_int4_preshuffle",
    ),
    microscaled_quantize: (
        "RoundingMode",
        "calculate_group_max",
        "global_scale_nvfp4",
        "nvfp4_quantize_stacked",
        "quantize_mx4_stacked",
        "to_mxfp8",
        "triton_quantize_mx4",
        "triton_quantize_mx4_unpack",
        "triton_quantize_nvfp4",
    ),
    blocked_scales: ("from_blocked", "to_blocked"),
    fp4_dequantize: ("dequantize_mx4", "dequantize_nvfp4", "fp4_to_float"),
}
_PUBLIC = FUNCTIONS | {
    name: getattr(home, name) for home, names in _OTHERS.items() for name in names
}
globals().update(_PUBLIC, __all__=list(_PUBLIC))
