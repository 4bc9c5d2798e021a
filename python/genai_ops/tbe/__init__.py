"""Table-batched embedding (TBE) lookups for inference, and the row quantizers."""

from genai_ops.tbe.enums import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType
from genai_ops.tbe.module import IntNBitTableBatchedEmbeddingBagsCodegen
from genai_ops.tbe.quantize import (
    FloatToFused8BitRowwiseQuantized,
    FloatToFusedNBitRowwiseQuantizedSBHalf,
    FloatToHFP8Quantized,
    Fused8BitRowwiseQuantizedToFloat,
    FusedNBitRowwiseQuantizedSBHalfToFloat,
    HFP8QuantizedToFloat,
)

__all__ = [
    "BoundsCheckMode",
    "EmbeddingLocation",
    "FloatToFused8BitRowwiseQuantized",
    "FloatToFusedNBitRowwiseQuantizedSBHalf",
    "FloatToHFP8Quantized",
    "Fused8BitRowwiseQuantizedToFloat",
    "FusedNBitRowwiseQuantizedSBHalfToFloat",
    "HFP8QuantizedToFloat",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "PoolingMode",
    "SparseType",
]
