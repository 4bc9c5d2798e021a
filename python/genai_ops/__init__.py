"""FP8, BF16 and INT8 GEMM, quantization and embedding kernels behind one thin API."""

from genai_ops import _startup  # noqa: F401  # isort: skip  # Before anything that is slow to import.

from importlib.metadata import version

from genai_ops import compat, nn, reference, tbe
from genai_ops._backends import (
    backends,
    counts_were_clamped,
    debug_mode,
    default_fp8,
    use_backend,
    use_fp8,
)
from genai_ops.activation import silu_mul, silu_mul_quant
from genai_ops.bucketize import (
    block_bucketize_sparse_features,
    block_bucketize_sparse_features_inference,
    populate_bucketized_permute,
)
from genai_ops.checkpoints import load_model, save_model
from genai_ops.compat.renames import keep_old_names as _keep_old_names
from genai_ops.fnuz import to_fnuz
from genai_ops.gemm import (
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
from genai_ops.grouped import (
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
from genai_ops.nn.convert import quantize_model
from genai_ops.quantize import (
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

__version__ = version("genai-ops")
_keep_old_names(globals())

__all__ = [
    "backends",
    "bf16bf16bf16",
    "bf16bf16bf16_grouped",
    "bf16bf16bf16_grouped_cat",
    "bf16bf16bf16_grouped_dynamic",
    "bf16bf16bf16_grouped_stacked",
    "bf16f8bf16_rowwise",
    "block_bucketize_sparse_features",
    "block_bucketize_sparse_features_inference",
    "ck_preshuffle",
    "compat",
    "counts_were_clamped",
    "debug_mode",
    "default_fp8",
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
    "load_model",
    "nn",
    "populate_bucketized_permute",
    "quantize_fp8_block",
    "quantize_fp8_group",
    "quantize_fp8_per_col",
    "quantize_fp8_per_row",
    "quantize_fp8_per_tensor",
    "quantize_fp8_per_tensor_fixed_scale",
    "quantize_fp8_row",
    "quantize_fp8_tensor",
    "quantize_model",
    "reference",
    "save_model",
    "silu_mul",
    "silu_mul_quant",
    "tbe",
    "to_fnuz",
    "use_backend",
    "use_fp8",
]
