"""A slow, obvious torch version of every op. Tests compare against these; no op falls back to them.

They take the ops' arguments, and check only that each tensor has its memory.
"""

from genai_ops._tensors import checking_tensors as _checking_tensors
from genai_ops.reference.activation import silu_mul, silu_mul_quant
from genai_ops.reference.bucketize import (
    block_bucketize_sparse_features,
    block_bucketize_sparse_features_inference,
    populate_bucketized_permute,
)
from genai_ops.reference.gemm import (
    bf16bf16bf16,
    bf16f8bf16_rowwise,
    ck_preshuffle,
    f8f8bf16,
    f8f8bf16_blockwise,
    f8f8bf16_groupwise,
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_out,
    f8f8bf16_rowwise_preshuffle,
    f8f8bf16_tensorwise,
    f8f8f16_rowwise,
    f8f8f16_rowwise_preshuffle,
    i8i8bf16,
    i8i8bf16_dynamic,
)
from genai_ops.reference.grouped import (
    bf16bf16bf16_grouped,
    bf16bf16bf16_grouped_cat,
    bf16bf16bf16_grouped_dynamic,
    bf16bf16bf16_grouped_stacked,
    f8f8bf16_groupwise_grouped,
    f8f8bf16_rowwise_batched,
    f8f8bf16_rowwise_grouped,
    f8f8bf16_rowwise_grouped_cat,
    f8f8bf16_rowwise_grouped_dynamic,
    f8f8bf16_rowwise_grouped_mm,
    f8f8bf16_rowwise_grouped_stacked,
)
from genai_ops.reference.quantize import (
    dequantize_fp8_block,
    dequantize_fp8_row,
    get_fp8_per_tensor_scale,
    quantize_fp8_block,
    quantize_fp8_group,
    quantize_fp8_per_col,
    quantize_fp8_per_row,
    quantize_fp8_per_tensor,
    quantize_fp8_per_tensor_fixed_scale,
    quantize_fp8_row,
    quantize_fp8_tensor,
)

__all__ = [
    "bf16bf16bf16",
    "bf16bf16bf16_grouped",
    "bf16bf16bf16_grouped_cat",
    "bf16bf16bf16_grouped_dynamic",
    "bf16bf16bf16_grouped_stacked",
    "bf16f8bf16_rowwise",
    "block_bucketize_sparse_features",
    "block_bucketize_sparse_features_inference",
    "ck_preshuffle",
    "dequantize_fp8_block",
    "dequantize_fp8_row",
    "f8f8bf16",
    "f8f8bf16_blockwise",
    "f8f8bf16_groupwise",
    "f8f8bf16_groupwise_grouped",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_cat",
    "f8f8bf16_rowwise_grouped_dynamic",
    "f8f8bf16_rowwise_grouped_mm",
    "f8f8bf16_rowwise_grouped_stacked",
    "f8f8bf16_rowwise_out",
    "f8f8bf16_rowwise_preshuffle",
    "f8f8bf16_tensorwise",
    "f8f8f16_rowwise",
    "f8f8f16_rowwise_preshuffle",
    "get_fp8_per_tensor_scale",
    "i8i8bf16",
    "i8i8bf16_dynamic",
    "populate_bucketized_permute",
    "quantize_fp8_block",
    "quantize_fp8_group",
    "quantize_fp8_per_col",
    "quantize_fp8_per_row",
    "quantize_fp8_per_tensor",
    "quantize_fp8_per_tensor_fixed_scale",
    "quantize_fp8_row",
    "quantize_fp8_tensor",
    "silu_mul",
    "silu_mul_quant",
]
globals().update({name: _checking_tensors(globals()[name]) for name in __all__})
