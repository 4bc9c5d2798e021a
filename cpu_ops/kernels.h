// What an instruction set supplies: stateless micro-kernels and a row of block sizes.
//
// GEMM operands are widened into 32-bit "words". A word holds one fp32, or two bf16 where the CPU
// multiplies pairs, so the loop nest is the same for both.
#pragma once

#include <cstdint>

#include "core/problems.h"

namespace genai_ops::cpu {

using Word = uint32_t;

inline constexpr int64_t kCacheLine = 64;
inline constexpr int64_t kStep = kPackDepth;  // Widened rows are padded with zeros to a multiple.
inline constexpr int kDotColumns = kPackRows;
inline constexpr int kMaxDotRows = 6;
inline constexpr int kMaxTilePanels = 2;
inline constexpr int kDtypeCount = static_cast<int>(Dtype::f32) + 1;

// A plain or packed operand, seen as bundles of kPackRows rows that advance kStep elements a step.
struct Rows {
  const uint8_t* data;
  int64_t bundle_bytes, row_bytes, step_bytes;

  [[gnu::always_inline]] const uint8_t* row(uint64_t index) const {
    return data + int64_t(index / kPackRows) * bundle_bytes +
           int64_t(index % kPackRows) * row_bytes;
  }
};

// Rows [first, first + count) of an operand, `depth` elements of each.
struct Strip {
  Rows rows;
  int64_t first, count, depth;
};

// Few rows of x: sums[i][j] = x[i] . w[j], with w widened in registers.
struct DotArgs {
  const Word* x;
  int64_t x_stride;
  Strip w;
  float* sums;
  int64_t sums_stride;
};

// Many rows of x: sums[panel][j][lane] += x[panel][.][lane] . w[j], over `words` words.
struct TileArgs {
  const Word* x;
  const Word* w;  // Blocking::strip_rows rows, Blocking::strip_stride() apart.
  int64_t words;
  float* sums;
  int64_t sums_stride;  // From one panel to the next.
  bool accumulate;
  Strip next_w;  // Fetched between the multiplications, so that memory and arithmetic overlap.
};

inline constexpr int64_t kTileUnroll = 16;

// y = sums * unit * x_scale * w_scale + bias, for one row.
struct FinishArgs {
  const float* sums;  // This and the next two are readable up to a whole vector.
  const float* w_scale;
  const float* bias;
  float unit, x_scale;
  uint8_t* y;
  int64_t count;
};

// q = x / scale, for one row.
struct EncodeArgs {
  const uint8_t* x;
  uint8_t* q;
  int64_t count;
  float scale;
  float amax;             // Of x, before any cap.
  const uint8_t* next_x;  // Fetched meanwhile.
  uint32_t key;           // Selects the row's random bits, in stochastic rounding.
};

struct Blocking {
  int lanes;              // Words in a vector, and so rows of x in a panel.
  int elements_per_word;  // 1 or 2.
  int dot_rows;           // Rows of x whose sums a dot kernel holds in registers.
  int dot_limit;          // The largest M for which dot kernels beat tile kernels.
  int strip_rows;         // Rows of w in a tile.
  int strip_words;        // A widened strip of w stays in L1.
  int block_rows;         // block_rows x strip_words of x stay in L2,
  int block_columns;      // and so do block_rows x block_columns sums.

  // One line more than a row needs, so that the rows fall in different cache sets.
  [[gnu::always_inline]] constexpr int64_t strip_stride() const {
    return strip_words + kCacheLine / int64_t{sizeof(Word)};
  }
};

template <class T>
struct ByDtype {
  T entries[kDtypeCount];

  constexpr T& operator[](Dtype dtype) { return entries[static_cast<int>(dtype)]; }
  constexpr const T& operator[](Dtype dtype) const { return entries[static_cast<int>(dtype)]; }
};

struct Kernels {
  Blocking blocking;

  // Widened values are the true ones divided by `unit`, a power of two.
  ByDtype<float> unit;
  ByDtype<void (*)(const Strip&, Word* out, int64_t out_stride)> widen;
  // Transposes a square of lanes x lanes words.
  void (*transpose)(const void* in, int64_t in_stride, void* out, int64_t out_stride);
  ByDtype<void (*)(const DotArgs&)> dot[kMaxDotRows];  // By rows of x, less one.
  void (*tile[kMaxTilePanels])(const TileArgs&);       // By panels of x, less one.
  void (*begin_tiles)();                               // Null, or called around a thread's tiles.
  void (*end_tiles)();
  ByDtype<void (*)(const FinishArgs&)> finish;
  ByDtype<void (*)(const uint8_t* in, float* out, int64_t count)> to_float;

  ByDtype<float (*)(const uint8_t* x, int64_t count)> amax;  // NaN if any element is.
  ByDtype<ByDtype<void (*)(const EncodeArgs&)>> encode;      // By x's type, then q's.
  ByDtype<ByDtype<void (*)(const EncodeArgs&)>> encode_stochastic;
  ByDtype<void (*)(const uint8_t* q, float scale, uint8_t* y, int64_t count)> dequantize;
};

extern const Kernels kGenericKernels, kAvx2Kernels, kAvx512Kernels, kAvx512Bf16Kernels, kAmxKernels;

}  // namespace genai_ops::cpu
