// The descriptor of a table-batched embedding lookup, and what every back end makes of its indices.
//
// Every back end gives the same bits, which are FBGEMM's: each sum starts at 0 and takes the bag's
// rows in order, as fma(scale * weight, code, sum + bias * weight) or fma(weight, value, sum).
#pragma once

#include "core/arrays.h"

namespace genai_ops {

// These three have the numbers of FBGEMM's enums.
enum class RowFormat : int32_t { f32, f16, i8, i4, i2, bf16, fp8 };
enum class Pooling : int32_t { sum, mean, none };
enum class Bounds : int32_t { fatal, warning, ignore, none };
inline constexpr int kRowFormats = 7;

constexpr int code_bits(RowFormat format) {
  return format == RowFormat::f32                                ? 32
         : format == RowFormat::f16 || format == RowFormat::bf16 ? 16
         : format == RowFormat::i4                               ? 4
         : format == RowFormat::i2                               ? 2
                                                                 : 8;
}

// An integer row starts with an fp16 scale and an fp16 bias. Its codes follow, low bits first.
constexpr int header_bytes(RowFormat format) {
  return format == RowFormat::i8 || format == RowFormat::i4 || format == RowFormat::i2 ? 4 : 0;
}

constexpr int64_t used_bytes(RowFormat format, int64_t dim) {
  return header_bytes(format) + dim * code_bits(format) / 8;
}

// It has a sign, subnormals, and neither infinity nor NaN.
struct TableFp8 {
  int32_t mantissa_bits, exponent_bias;
};

inline constexpr int64_t kPruned = -1;

// One input feature, and its table.
struct TbeFeature {
  Matrix table;
  int64_t rows;
  Counts remapping;  // From an index to its row, or to kPruned.
  int64_t limit;     // Of the indices: the size of the remapping, or else `rows`.
  int64_t column;    // Where its results start in a row of y.
  int32_t dim;
  RowFormat format;
};

struct TbeProblem {
  const TbeFeature* features;  // On the host.
  int64_t feature_count, batch, index_count;
  Integers indices, offsets;  // Bag b of feature f starts at offsets[f * batch + b].
  const uint8_t* weights;     // One fp32 for each index.
  Pooling pooling;
  Bounds bounds;
  TableFp8 fp8;
  Matrix y;       // A row for each b, or with no pooling for each index.
  Dtype y_dtype;  // uint8 copies each row as it is.

  // What was out of bounds: how many offsets and indices, and the place of the first of each, as
  // counted back from the end, where 0 stands for none.
  uint64_t *fault_count, *first_faults;

  constexpr int64_t bags() const { return feature_count * batch; }

  GENAI_ANYWHERE bool is_good_offset(int64_t bag) const {
    const int64_t offset = offsets[bag];
    if (bag == bags() && bounds != Bounds::none && offset != index_count) return false;
    return offset >= (bag ? offsets[bag - 1] : 0) && offset >= 0 && offset <= index_count;
  }

  // Clamps the offsets in turn, in place, unless that is fatal. Returns whether they are now good.
  GENAI_ANYWHERE bool repair_offsets() const {
    for (int64_t bag = 0; bag <= bags(); ++bag) {
      if (is_good_offset(bag)) continue;
      if (!(*fault_count)++) first_faults[0] = bags() + 1 - bag;
      if (bounds == Bounds::fatal) return false;
      const bool to_end = offsets[bag] > index_count || (bag == bags() && bounds != Bounds::none);
      offsets.set(bag, to_end ? index_count : bag ? offsets[bag - 1] : 0);
    }
    return true;
  }
};

constexpr bool is_good_index(const TbeFeature& feature, int64_t index) {
  return uint64_t(index) + 1 <= uint64_t(feature.limit);  // kPruned is good.
}

// Whether a bad index becomes 0, in the caller's tensor too. Otherwise it counts as pruned.
constexpr bool repairs_indices(const TbeFeature& feature, Bounds bounds) {
  return (bounds == Bounds::warning || bounds == Bounds::ignore) && feature.limit > 0;
}

// The row that an index stands for, or kPruned. No index leads outside the table.
GENAI_ANYWHERE inline int64_t row_for(const TbeFeature& feature, Bounds bounds, int64_t index) {
  if (!is_good_index(feature, index)) index = repairs_indices(feature, bounds) ? 0 : kPruned;
  if (index == kPruned || !feature.remapping.data) return index;
  const int64_t row = feature.remapping[index];
  return uint64_t(row) < uint64_t(feature.rows) ? row : kPruned;
}

}  // namespace genai_ops
