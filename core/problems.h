// Problem descriptors: plain data that the core has validated, so a back end need not. A null
// pointer stands for an operand that was left out.
#pragma once

#include <cstdint>

#include "core/arrays.h"

namespace genai_ops {

// How a largest magnitude gives a scale, where a = max(min(amax, cap), amax_floor).
struct Recipe {
  // False: scale = a / largest, and q = x / scale.
  // True: r = largest / a, q = x * r, and scale = 1 / r.
  bool multiplies;
  float amax_floor;

  // What x is divided or multiplied by. A NaN `amax` fails both comparisons, and so gives NaN.
  constexpr float factor(float amax, float cap, float largest) const {
    if (amax > cap) amax = cap;
    if (amax < amax_floor) amax = amax_floor;
    return multiplies ? largest / amax : amax / largest;
  }
  constexpr float scale(float factor) const { return multiplies ? 1 / factor : factor; }
};

inline constexpr Recipe kDividingRecipe{false, 1.0f / 512};
inline constexpr Recipe kLowFloorDividingRecipe{false, 1e-12f};
inline constexpr Recipe kMultiplyingRecipe{true, 1e-12f};

// ---- GEMM

enum class WeightLayout : int32_t {
  plain,
  // [ceil(N / kPackRows), ceil(K / kPackDepth), kPackRows, kPackDepth], padded with zeros: the rows
  // that a kernel reads together are one aligned stream. Programs saved by torch.export hold this
  // layout, so a different one needs a different op.
  packed,
  // CK's [N / kShuffleSide, K / kShuffleSide, kShuffleSide, kShuffleSide], where N is a multiple
  // of kShuffleSide and K of kShuffleDepth.
  preshuffled,
};

inline constexpr int64_t kPackRows = 4, kPackDepth = 64;
inline constexpr int64_t kShuffleSide = 16, kShuffleDepth = 64;
inline constexpr int64_t kGroupwiseSide = 128;
inline constexpr int64_t kPaddedDepth = 16;
inline constexpr int64_t kCostlyCopy = 1 << 20;  // Copying this many weights earns a warning.

// y[m, n] = sum over k of (x[m, k] * its scale) * (w[n, k] * its scale), plus bias[n].
struct GemmGroup {
  int64_t m, n, k;
  Matrix x, w, y;  // w.row_bytes is unused unless w is plain.
  Scales x_scale, w_scale;
  const uint8_t* bias;
};

// The elements that share a scale.
struct ScaleBlocks {
  int64_t x_rows = 1, w_rows = 1;
  int64_t depth = 0;  // A multiple of kPackDepth, or 0 for all of K.

  // The scales in a row of k elements. An empty row has one.
  constexpr int64_t along(int64_t k) const { return depth && k ? ceil_div(k, depth) : 1; }
};

// Which size of the whole is shared out among the groups.
enum class Cut : int32_t {
  none,
  // Scales of x that vary along K are then one [blocks of K, group's rows] array for each group.
  rows,
  columns,
  depth,
  padded_rows,  // Each group has all the rows, and uses the first few.
};

// Makes many groups of one. The sizes stay on the device, so that no call has to wait for it.
struct Split {
  int64_t count;
  Cut cut;
  Counts sizes;
  bool cumulative;  // `sizes` holds where each group ends.
  bool zero_rest;   // Rows of y that no group uses become zeros; otherwise they are not touched.
  // Bytes from one group to the next, besides what the cut moves.
  int64_t x_step, w_step, y_step, x_scale_step, w_scale_step, bias_step;
};

// How the caller wants a GPU to share out the work. Neither field changes a result.
struct Parallelism {
  int32_t max_units = 0;  // The multiprocessors that it may occupy, or 0 for all.
  int32_t split_k = 1;    // Slices of K that run side by side. Only one int8 group may have more.
};

// Every GEMM op lowers to a list of groups that share their types.
struct GemmProblem {
  Dtype x_dtype, w_dtype, y_dtype, bias_dtype;  // int8 operands are summed in int32.
  WeightLayout w_layout = WeightLayout::plain;
  bool w_padded = false;  // Zeros follow each plain row, up to a multiple of kPaddedDepth.
  // W has e4m3fn's codes as e4m3fnuz, so each stands for twice its value, and quantize_x rounds as
  // for e4m3fn. Only a back end whose own FP8 is e4m3fnuz is given this.
  bool w_halved = false;
  ScaleBlocks blocks;
  float scale = 1;  // Multiplies every sum. It is 1 wherever the groups have scales.
  // Quantize x to w_dtype first, with a scale for each block, instead of reading x_scale.
  const Recipe* quantize_x = nullptr;
  bool fast_accum = true;  // Allows a GPU's reduced-precision accumulation.
  Parallelism parallelism;
  const GemmGroup* groups;
  int64_t group_count;
  const Split* split = nullptr;  // Applies to the one group.
};

// ---- Quantize and pointwise

// What shares a scale.
enum class Granularity : int32_t { row, block, column, tensor };

struct QuantizeProblem {
  Granularity granularity;
  int64_t rows, columns;
  Dtype x_dtype, q_dtype;
  Matrix x, q;
  Scales scale;
  Recipe recipe;            // By column or by tensor, it divides.
  const uint8_t* amax_cap;  // One fp32.
  const int64_t* seed;      // Asks for stochastic rounding, by row or by tensor.

  struct ByRow {
    int64_t q_columns;  // At least `columns`; the rest is filled with zeros.
    // One for every `rows_per_matrix` rows. Rows from there on count as zeros, and are not read.
    Counts valid_rows;
    int64_t rows_per_matrix;
    Matrix up;  // Quantize silu(x) * up.
  } by_row;

  struct ByBlock {
    int64_t rows, columns;
    bool grouped;  // Puts the scales in the order of Cut::rows. Rows left over form one more group.
    Counts group_sizes;
    int64_t group_count;
  } by_block;

  struct ByTensor {
    bool finds_scale, encodes;  // Either half may be left out.
    Counts batch;               // Only the first batch[0] * rows_per_entry rows set the scale.
    int64_t rows_per_entry;
  } by_tensor;
};

// y = bf16(q * its block's scale)
struct DequantizeProblem {
  int64_t rows, columns, block_rows, block_columns;
  Dtype q_dtype;
  Matrix q, y;
  Scales scale;
};

// y = silu(x) * up, with the arithmetic of genai_ops.reference.
struct SiluMulProblem {
  int64_t rows, columns;
  Dtype dtype;
  Matrix x, up, y;
  Counts valid_rows;  // One value. Rows from there on become zeros, and are not read.
};

}  // namespace genai_ops
