"""FP8 and BF16 GEMM and quantization kernels behind one thin API."""

from importlib.metadata import version

from genai_ops import nn, reference
from genai_ops._backends import backends, use_backend
from genai_ops.gemm import (
    bf16bf16bf16,
    bf16f8bf16_rowwise,
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_out,
    f8f8f16_rowwise,
)
from genai_ops.nn.convert import quantize_model
from genai_ops.quantize import dequantize_fp8_row, quantize_fp8_per_row, quantize_fp8_row

__version__ = version("genai-ops")

__all__ = [
    "backends",
    "bf16bf16bf16",
    "bf16f8bf16_rowwise",
    "dequantize_fp8_row",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_out",
    "f8f8f16_rowwise",
    "nn",
    "quantize_fp8_per_row",
    "quantize_fp8_row",
    "quantize_model",
    "reference",
    "use_backend",
]
