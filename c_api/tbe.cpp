#include "c_api/c_caller.h"
#include "core/sparse/tbe_op.h"

namespace genai_ops::c_api {
namespace {

constexpr int64_t kMostTables = 1 << 14;

TbeFeature feature_of(CCaller& caller, Call& call, const genai_ops_table* given,
                      const std::string& name, int64_t column) {
  const genai_ops_table table = copy_of(given, name);
  require_range(name + ".format", table.format, 0, kRowFormats - 1);
  require_range(name + ".dim", table.dim, 1, kWidestRow);
  const RowFormat format = RowFormat(table.format);
  if (int64_t{table.dim} * code_bits(format) % 8) {
    refuse(name + ".dim is " + std::to_string(table.dim) + ", but a row must be whole bytes");
  }
  const Tensor rows =
      call.tensor(caller.argument(table.rows, call.kept_name(name + ".rows")), "", kBytes);
  const int64_t bytes = used_bytes(format, table.dim);
  if (rows.dims() != 2 || rows.size(1) < bytes) {
    call.fail_shape(rows, "its format and dim need [rows, " + std::to_string(bytes) + " or more]");
  }
  // Kernels read a row's padding, up to where the next row starts.
  if (!rows.is_contiguous()) refuse(rows.label() + " must be contiguous");
  const int64_t count = rows.size(0);
  TbeFeature feature{{rows.data(), rows.size(1)}, count, {}, count, column, table.dim, format};
  if (table.remapping) {
    const Handle handle = caller.argument(table.remapping, call.kept_name(name + ".remapping"));
    Tensor remapping = call.tensor(handle, "", kIndices);
    call.require_dims(remapping, 1, 1, "[indices]");
    feature.limit = remapping.count();
    feature.remapping = {feature.limit ? remapping.flat() : nullptr, remapping.dtype()};
  }
  return feature;
}

std::vector<TbeFeature> features_of(CCaller& caller, Call& call, const genai_ops_tbe_args& args) {
  require_range("table_count", args.table_count, 1, kMostTables);
  // The caller's version of the struct sets the array's stride.
  const size_t stride = copy_of(args.tables, "tables").struct_size;
  std::vector<TbeFeature> features;
  for (int64_t i = 0, column = 0; i < args.table_count; column += features[i++].dim) {
    const char* const table = reinterpret_cast<const char*>(args.tables) + i * stride;
    features.push_back(feature_of(caller, call, reinterpret_cast<const genai_ops_table*>(table),
                                  call.item_name("tables", i), column));
  }
  return features;
}

}  // namespace
}  // namespace genai_ops::c_api

genai_ops_status genai_ops_tbe(const genai_ops_context* context, const genai_ops_launch* launch,
                               const genai_ops_tbe_args* given) {
  using namespace genai_ops;
  using namespace genai_ops::c_api;
  return run(__func__, context, launch, [&](CCaller& caller, Call& call) {
    const genai_ops_tbe_args args = copy_of(given, "args");
    const bool has_own_fp8 = args.fp8_exponent_bits || args.fp8_exponent_bias;
    const Tensor y = call.tensor(caller.argument(args.y, "y"), "", kFloats);
    const TbeArguments lookup{caller.argument(args.indices, "indices"),
                              caller.argument(args.offsets, "offsets"),
                              caller.optional(args.per_sample_weights, "per_sample_weights"),
                              args.pooling,
                              args.bounds_check,
                              y.dtype(),
                              has_own_fp8 ? args.fp8_exponent_bits : 4,
                              has_own_fp8 ? args.fp8_exponent_bias : 7,
                              [](int64_t table) { return std::to_string(table); }};
    require_range("pooling", lookup.pooling, 0, GENAI_OPS_POOL_NONE);
    require_range("bounds_check", lookup.bounds, 0, GENAI_OPS_BOUNDS_NONE);
    require_range("fp8_exponent_bits", lookup.exponent_bits, 1, kMostExponentBits);
    require_range("fp8_exponent_bias", lookup.exponent_bias, 0, kMostExponentBias);
    const Handle faults = caller.optional(args.fault_count, "fault_count");
    std::vector<TbeFeature> features = features_of(caller, call, args);
    for (const Handle written : {lookup.indices, lookup.offsets, faults}) {
      if (written) caller.require_apart(caller.tensor(written, ""));
    }
    const Handle count = faults ? faults : caller.scratch({1}, Dtype::i64, "").handle();
    caller.give_results({y});
    look_up(call, std::move(features), count, lookup);
  });
}
