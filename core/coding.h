// What the codes of a mixed-input GEMM's operand stand for, and where their scales are.
#pragma once

#include "core/arrays.h"
#include "core/divisor.h"

namespace genai_ops {

inline constexpr int64_t kMixedBlockUnit = 16;  // Every block is a multiple of this.
inline constexpr int64_t kDeepestMixed = 1 << 22;
inline constexpr int64_t kScalePanelRows = 16;
// Blocked ("swizzled") scales lie in tiles of this many rows and columns.
inline constexpr int64_t kSwizzleRows = 128, kSwizzleColumns = 4;

constexpr int64_t swizzled_size(int64_t rows, int64_t columns) {
  return round_up(rows, kSwizzleRows) * round_up(columns, kSwizzleColumns);
}

// A value for each block of each row. Rows come in panels of kScalePanelRows, or of kSwizzleRows.
struct BlockScales {
  const uint8_t* data = nullptr;
  Dtype dtype = Dtype::other;
  bool swizzled = false;
  int64_t panel_bytes = 0, row_bytes = 0, depth_bytes = 0;
  int64_t step = 0;   // Bytes from one group to the next.
  int64_t bytes = 0;  // Of them all, where the groups' sizes say how they lie. Otherwise 0.

  static constexpr BlockScales strided(const uint8_t* data, Dtype dtype, int64_t row_bytes,
                                       int64_t depth_bytes) {
    return {data, dtype, false, kScalePanelRows * row_bytes, row_bytes, depth_bytes};
  }
  static constexpr BlockScales blocked(const uint8_t* data, Dtype dtype, int64_t columns) {
    return {data, dtype, true, swizzled_size(1, columns)};
  }

  // A scale's offset is the sum of these two.
  constexpr int64_t down(uint64_t row) const {
    if (!swizzled) return row / kScalePanelRows * panel_bytes + row % kScalePanelRows * row_bytes;
    return row / kSwizzleRows * panel_bytes + row % 32 * 16 + row % kSwizzleRows / 32 * 4;
  }
  constexpr int64_t along(uint32_t block) const {
    return swizzled ? int64_t{block / 4} * 512 + block % 4 : block * depth_bytes;
  }
  constexpr const uint8_t* at(int64_t row, uint32_t block) const {
    return data + down(row) + along(block);
  }
};

// The orders that preshuffle_i4 gives, for X of bf16 and of FP8.
enum class Shuffle : int32_t { none, for_bf16, for_fp8 };

constexpr bool can_shuffle(Shuffle shuffle, int64_t n, int64_t k) {
  return n % 16 == 0 && k % (shuffle == Shuffle::for_fp8 ? 32 : 16) == 0;
}

// What an operand's codes stand for: code * scale + zero, or (code - zero) * scale for a zero of
// int8. Without scales, they stand for themselves.
struct Coding {
  Divisor block;
  BlockScales scale, zero;
  Shuffle shuffle = Shuffle::none;
  bool has_fp8_table = false;  // The scales are negated, and each value is rounded to e4m3fn.
};

}  // namespace genai_ops
