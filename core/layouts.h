// How a weight [N, K] lies in memory. Each back end picks the layout that it wants, and packs it.
// Exported programs carry a buffer and its layout's name to other machines, so every back end must
// read all of these, and a row never changes.
#pragma once

#include "core/arrays.h"

namespace genai_ops {

// Tiles of `rows` by `depth` bytes, padded with zeros. A tile's rows are adjacent, and tiles run
// along K first.
struct WeightLayout {
  const char* name;
  int32_t rows, depth;
  // It holds e4m3fn's codes as e4m3fnuz, where the same bits are worth half.
  bool halved = false;

  constexpr bool operator==(const WeightLayout& other) const {
    return rows == other.rows && depth == other.depth && halved == other.halved;
  }
  constexpr bool is_tiled() const { return rows > 1; }
  constexpr int64_t padded_rows(int64_t n) const { return round_up(n, rows); }
  constexpr int64_t row_bytes(Dtype dtype, int64_t k) const {
    return round_up(bytes_of(dtype, k), depth);
  }
  // Where a byte of a row is. `stride` is row_bytes, or more for a layout that is not tiled.
  constexpr int64_t offset(int64_t stride, int64_t row, int64_t byte) const {
    if (!is_tiled()) return row * stride + byte;
    return (row - row % rows) * stride + (byte - byte % depth) * rows + row % rows * depth +
           byte % depth;
  }
};

inline constexpr WeightLayout kPlain{"plain", 1, 1};
// The four rows that a CPU's dot kernel reads together are one aligned stream.
inline constexpr WeightLayout k4x64{"4x64", 4, 64};
// For a CPU's mixed-input GEMM, whose lanes run along N: a word of 4-bit codes, or one FP8 code.
inline constexpr WeightLayout k16x4{"16x4", 16, 4}, k16x1{"16x1", 16, 1};
// With those two, it lays out a mixed-input GEMM's scales of any width. No weight takes it.
inline constexpr WeightLayout k16x2{"16x2", 16, 2};
// For a CPU's FP8 and INT8 GEMMs with lanes along N: the codes that make a word, of 32 rows.
inline constexpr WeightLayout k32x2{"32x2", 32, 2}, k32x4{"32x4", 32, 4};
// A GPU loads 16 bytes at a time.
inline constexpr WeightLayout kPaddedRows{"rows", 1, 16}, kHalvedRows{"rows-fnuz", 1, 16, true};

// What ck_preshuffle gives, where N is a multiple of kShuffleSide and K of kShuffleDepth.
inline constexpr int64_t kShuffleSide = 16, kShuffleDepth = 64;
inline constexpr WeightLayout kPreshuffled{"preshuffled", kShuffleSide, kShuffleSide};
inline constexpr WeightLayout kHalvedPreshuffled{"preshuffled-fnuz", kShuffleSide, kShuffleSide,
                                                 true};

inline constexpr WeightLayout kPackedLayouts[] = {
    k4x64, kPaddedRows, kHalvedRows, kPreshuffled, kHalvedPreshuffled, k16x4, k16x1, k32x2, k32x4};

constexpr bool is_preshuffled(const WeightLayout& layout) {
  return layout == kPreshuffled || layout == kHalvedPreshuffled;
}

// Only a mixed-input GEMM reads these.
constexpr bool is_for_mixed_inputs(const WeightLayout& layout) {
  return layout == k16x4 || layout == k16x1;
}

// A GEMM gets these only on a back end that would choose them. For any other, the core unpacks.
constexpr bool is_in_wide_panels(const WeightLayout& layout) {
  return layout == k32x2 || layout == k32x4;
}

// These two take four codes at once. e4m3fnuz has no -0, and keeps its NaN in that place.
constexpr uint32_t fn_as_fnuz(uint32_t codes) {
  const uint32_t magnitudes = codes & 0x7F7F7F7F;
  const uint32_t nonzero = (magnitudes + 0x7F7F7F7F) & 0x80808080;
  const uint32_t nan = (magnitudes + 0x01010101) & 0x80808080;
  return (magnitudes & ~(nan - (nan >> 7))) | (codes & nonzero) | nan;
}

constexpr uint32_t fnuz_as_fn(uint32_t codes) {
  const uint32_t nan = codes & ~((codes & 0x7F7F7F7F) + 0x7F7F7F7F) & 0x80808080;
  return codes - (nan >> 7);
}

}  // namespace genai_ops
