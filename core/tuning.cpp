#include "core/tuning.h"

#include "core/mixed.h"

namespace genai_ops {
namespace {

template <class... Parts>
std::string words(std::string text, Parts... parts) {
  const auto add = [&](auto part) {
    text += ' ';
    if constexpr (std::is_same_v<decltype(part), Dtype>) {
      text += name_of(part);
    } else {
      text += std::to_string(int64_t(part));
    }
  };
  (add(parts), ...);
  return text;
}

}  // namespace

// A layer shares a name with the op for its layout: the types around the product change little.
std::string name_of(const GemmProblem& p) {
  if (p.group_count == 0) return "";
  const GemmGroup& first = p.groups[0];
  return words("gemm", first.m, first.n, first.k, p.grouping ? p.grouping->count : p.group_count,
               p.mixed && p.mixed->x_in_int8 ? Dtype::i8
               : p.prologue.quantize         ? p.w_dtype
                                             : p.x_dtype,
               p.w_dtype, p.mixed ? p.mixed->w.block.value : p.blocks.depth,
               p.grouping ? p.grouping->axis : GroupAxis::none, is_preshuffled(p.w_layout),
               p.fast_accum);
}

std::string name_of(const QuantizeProblem& p) {
  const bool by_block = p.granularity == Granularity::block;
  const bool gated = p.granularity == Granularity::row && p.by_row.up.data;
  return words("pointwise quantize", p.rows, p.columns, p.x_dtype, p.granularity,
               by_block ? p.by_block.rows : 0, by_block ? p.by_block.columns : 0, gated);
}

std::string name_of(const DequantizeProblem& p) {
  return words("pointwise dequantize", p.rows, p.columns, p.block_rows, p.block_columns);
}

std::string name_of(const SiluMulProblem& p) {
  return words("pointwise silu_mul", p.rows, p.columns, p.dtype);
}

std::string name_of(const TbeProblem& p) {
  int64_t rows = 0, bytes = 0;
  for (int64_t i = 0; i < p.feature_count; ++i) {
    rows += p.features[i].rows, bytes += used_bytes(p.features[i].format, p.features[i].dim);
  }
  return words(p.pooling == Pooling::none ? "no_bag" : "pooled", p.batch, p.feature_count, rows,
               bytes, p.features[0].format);
}

}  // namespace genai_ops
