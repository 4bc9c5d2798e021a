"""The one list of op schemas."""

_Q4 = "Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale"
_Q4_LISTS = _Q4.replace("Tensor", "Tensor[]")
_FAST = "bool use_fast_accum=True"
_BIAS_FAST = f"Tensor? bias=None, {_FAST}"
_ROWWISE = f"({_Q4}, {_BIAS_FAST}) -> Tensor"
_INPUT_BS_UB = "Tensor input, Tensor? bs=None, Tensor? scale_ub=None"
_STOCHASTIC = "bool stochastic_rounding=False"
_TRITON_DEVICE = "bool use_triton=True, Device? output_device=None"
_BLOCKS = "int block_m=256, int block_k=256"
_BUCKETIZE = (
    "Tensor lengths, Tensor indices, bool bucketize_pos, bool sequence, Tensor block_sizes,"
    " SymInt my_size, Tensor? weights=None, Tensor? batch_size_per_feature=None, SymInt max_B=-1,"
    " Tensor[]? block_bucketize_pos=None"
)
_BUCKETIZE_REST = (
    "bool keep_orig_idx=False, Tensor? total_num_blocks=None,"
    " Tensor? keep_orig_idx_per_feature=None"
)
_BUCKETIZED = "Tensor, Tensor, Tensor?, Tensor?, Tensor?"

SCHEMAS = {
    "f8f8bf16_rowwise": _ROWWISE,
    "f8f8bf16_rowwise_out": f"({_Q4}, Tensor(a!) output, {_BIAS_FAST}) -> ()",
    "f8f8f16_rowwise": _ROWWISE,
    "f8f8bf16_rowwise_preshuffle": _ROWWISE,
    "f8f8f16_rowwise_preshuffle": _ROWWISE,
    "f8f8bf16_blockwise": f"({_Q4}, int block_m=128, int block_n=128, int block_k=128) -> Tensor",
    "f8f8bf16_groupwise": f"({_Q4}) -> Tensor",
    "f8f8bf16_tensorwise": f"(Tensor XQ, Tensor WQ, float scale, {_FAST}) -> Tensor",
    "f8f8bf16": f"(Tensor XQ, Tensor WQ, Tensor scale, {_FAST}) -> Tensor",
    "i8i8bf16": "(Tensor XQ, Tensor WQ, float scale, int split_k=1) -> Tensor",
    "i8i8bf16_dynamic": "(Tensor XQ, Tensor WQ, Tensor scale, int split_k=1) -> Tensor",
    "bf16f8bf16_rowwise": "(Tensor X, Tensor WQ, Tensor w_scale, Tensor? bias=None) -> Tensor",
    "bf16bf16bf16": "(Tensor X, Tensor W, Tensor? bias=None) -> Tensor",
    "f8f8bf16_rowwise_batched": f"({_Q4}, {_BIAS_FAST}, Tensor(a!)? output=None) -> Tensor(a!)",
    "f8f8bf16_rowwise_grouped": f"({_Q4_LISTS}) -> Tensor[]",
    "f8f8bf16_rowwise_grouped_cat": f"({_Q4_LISTS}) -> Tensor",
    "f8f8bf16_rowwise_grouped_stacked": f"({_Q4}, Tensor M_sizes) -> Tensor",
    "f8f8bf16_rowwise_grouped_dynamic": (
        f"({_Q4}, Tensor zero_start_index_M, bool zeroing_output_tensor=True) -> Tensor"
    ),
    "f8f8bf16_rowwise_grouped_mm": f"({_Q4}, Tensor? offsets, Tensor(a!) output) -> Tensor(a!)",
    "f8f8bf16_groupwise_grouped": f"({_Q4}, Tensor M_sizes) -> Tensor",
    "bf16bf16bf16_grouped": "(Tensor[] X, Tensor[] W) -> Tensor[]",
    "bf16bf16bf16_grouped_cat": "(Tensor[] X, Tensor[] W) -> Tensor",
    "bf16bf16bf16_grouped_stacked": (
        "(Tensor X, Tensor W, Tensor M_sizes, Tensor(a!)? out=None, int? num_sms=None)"
        " -> Tensor(a!)"
    ),
    "bf16bf16bf16_grouped_dynamic": "(Tensor X, Tensor W, Tensor zero_start_index_M) -> Tensor",
    "quantize_fp8_row": (
        f"(Tensor a, Tensor? scale_ub=None, Tensor? zero_start_index_M=None, {_TRITON_DEVICE},"
        " int? align_rows_to=None, float? eps_opt=0.001953125) -> (Tensor, Tensor)"
    ),
    "quantize_fp8_per_row": (
        f"({_INPUT_BS_UB}, ScalarType? output_dtype=None, {_STOCHASTIC}) -> Tensor[]"
    ),
    "quantize_fp8_per_col": f"({_INPUT_BS_UB}) -> Tensor[]",
    "quantize_fp8_per_tensor": f"({_INPUT_BS_UB}, {_STOCHASTIC}) -> Tensor[]",
    "quantize_fp8_tensor": (
        f"({_INPUT_BS_UB}, {_STOCHASTIC}, bool use_triton=True) -> (Tensor, Tensor)"
    ),
    "get_fp8_per_tensor_scale": f"({_INPUT_BS_UB}) -> Tensor",
    "quantize_fp8_per_tensor_fixed_scale": (
        "(Tensor input, Tensor scale, Tensor? bs=None, bool stochatic_rounding=False) -> Tensor"
    ),
    "quantize_fp8_block": (
        f"(Tensor x, {_BLOCKS}, Tensor? scale_ub=None, {_TRITON_DEVICE}, bool k_major=True)"
        " -> (Tensor, Tensor)"
    ),
    "quantize_fp8_group": (
        "(Tensor x, int group_size=128, Tensor? scale_ub=None, Tensor? m_sizes=None,"
        f" bool k_major=True, {_TRITON_DEVICE}) -> (Tensor, Tensor)"
    ),
    "dequantize_fp8_row": "(Tensor xq, Tensor x_scale) -> Tensor",
    "dequantize_fp8_block": f"(Tensor xq, Tensor x_scale, {_BLOCKS}) -> Tensor",
    "silu_mul": "(Tensor x0, Tensor x1, Tensor? valid_token_count=None) -> Tensor",
    "silu_mul_quant": (
        "(Tensor x0, Tensor x1, Tensor? scale_ub=None, Tensor? valid_token_count=None)"
        " -> (Tensor, Tensor)"
    ),
    "block_bucketize_sparse_features": f"({_BUCKETIZE}, {_BUCKETIZE_REST}) -> ({_BUCKETIZED})",
    "block_bucketize_sparse_features_inference": (
        f"({_BUCKETIZE}, bool return_bucket_mapping=False, {_BUCKETIZE_REST})"
        f" -> ({_BUCKETIZED}, Tensor?)"
    ),
    "populate_bucketized_permute": (
        "(Tensor lengths, Tensor bucketized_lengths, Tensor bucket_mapping) -> Tensor"
    ),
    "_tbe_lookup": (
        "(Tensor weights, Tensor index_remapping, Tensor(a!) indices, Tensor(b!) offsets,"
        " Tensor? per_sample_weights, Tensor(c!) bounds_check_warning, int[] layout, str[] names,"
        " int pooling_mode, int bounds_check_mode, ScalarType output_dtype, int fp8_exponent_bits,"
        " int fp8_exponent_bias) -> Tensor"
    ),
    "_packed_gemm": (
        "(Tensor XQ, Tensor weight, Tensor x_scale, Tensor weight_scale, Tensor? bias,"
        " int out_features, int in_features, int block_n, int block_k, ScalarType out_dtype,"
        " bool halved) -> Tensor"
    ),
    "_packed_linear": (
        "(Tensor input, Tensor weight, Tensor weight_scale, Tensor? bias, int out_features,"
        " int in_features, str recipe, bool halved=False) -> Tensor"
    ),
}
