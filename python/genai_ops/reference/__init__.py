"""A slow, obvious torch version of every op. Tests compare against these; no op falls back to them.

They take the ops' arguments and do not validate them.
"""

from genai_ops.reference.gemm import (
    bf16bf16bf16,
    bf16f8bf16_rowwise,
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_out,
    f8f8f16_rowwise,
)
from genai_ops.reference.quantize import dequantize_fp8_row, quantize_fp8_per_row, quantize_fp8_row

__all__ = [
    "bf16bf16bf16",
    "bf16f8bf16_rowwise",
    "dequantize_fp8_row",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_out",
    "f8f8f16_rowwise",
    "quantize_fp8_per_row",
    "quantize_fp8_row",
]
