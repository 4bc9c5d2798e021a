// Problem descriptors: plain data that the core has validated, so a back end need not. A null
// pointer stands for an operand that was left out.
#pragma once

#include <cstdint>

#include "core/layouts.h"
#include "core/scaling.h"

namespace genai_ops {

// ---- GEMM

inline constexpr int64_t kBlockDepthUnit = 64;   // Scales change along K at multiples of this.
inline constexpr int64_t kCostlyCopy = 1 << 20;  // Copying this many weights earns a warning.

// y[m, n] = sum over k of (x[m, k] * its scale) * (w[n, k] * its scale), plus bias[n].
struct GemmGroup {
  int64_t m, n, k;
  Matrix x, w, y;
  Scales x_scale, w_scale;
  const uint8_t* bias;
};

// The elements that share a scale.
struct ScaleBlocks {
  int64_t x_rows = 1, w_rows = 1;
  int64_t depth = 0;  // A multiple of kBlockDepthUnit, or 0 for all of K.

  // The scales in a row of k elements. An empty row has one.
  constexpr int64_t along(int64_t k) const { return depth && k ? ceil_div(k, depth) : 1; }
};

// Which size of the whole is shared out among the groups.
enum class GroupAxis : int32_t {
  none,
  // Scales of x that vary along K are then one [blocks of K, group's rows] array for each group.
  m,
  n,
  k,
  padded_m,  // Each group has all the rows, and uses the first few.
};

// Makes many groups of one. The sizes stay on the device, so that no call has to wait for it.
struct Grouping {
  int64_t count;
  GroupAxis axis;
  Counts sizes;
  bool cumulative;  // `sizes` holds where each group ends.
  bool zero_rest;   // Rows of y that no group uses become zeros; otherwise they are not touched.
  // Bytes from one group to the next, besides the group's start along the axis.
  int64_t x_step, w_step, y_step, x_scale_step, w_scale_step, bias_step;
};

// How the caller wants a GPU to share out the work. Neither field changes a result.
struct Parallelism {
  int32_t max_units = 0;  // The multiprocessors that it may occupy, or 0 for all.
  int32_t split_k = 1;    // Slices of K that run side by side. Only one int8 group may have more.
};

// What is done to x before the product. The core runs it as a launch of its own, unless the back
// end says that it fuses it.
struct Prologue {
  // Quantizes x to w_dtype, with a scale for each `block`, in place of x_scale.
  const ScaleRule* quantize = nullptr;
  ScaleBlock block{};
};

// What is done to each sum, besides the groups' scales and bias. Every back end fuses it.
struct Epilogue {
  float scale = 1;  // It is 1 wherever the groups have scales.
  Dtype bias_dtype, y_dtype;
};

struct MixedInputs;

// Every GEMM op lowers to a list of groups that share their types.
struct GemmProblem {
  Dtype x_dtype, w_dtype;          // int8 operands are summed in int32.
  WeightLayout w_layout = kPlain;  // Only a back end whose own FP8 is e4m3fnuz gets a halved one.
  ScaleBlocks blocks;
  Prologue prologue;
  Epilogue epilogue;
  bool fast_accum = true;  // Allows a GPU's reduced-precision accumulation.
  Parallelism parallelism;
  const GemmGroup* groups;
  int64_t group_count;
  const Grouping* grouping = nullptr;  // Applies to the one group.
  const MixedInputs* mixed = nullptr;  // So does this: see mixed.h.
};

// Copies a weight of n by k into a layout, or out of it. A halved layout's plain form is e4m3fn.
struct PackProblem {
  WeightLayout layout;
  Dtype dtype;
  int64_t n, k;
  Matrix plain;
  uint8_t* packed;
  bool unpacks;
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
  ScaleRule rule;           // By column or by tensor, it divides.
  float largest;            // What the rule scales a largest magnitude to.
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
    bool grouped;  // Puts the scales in the order of GroupAxis::m. Rows left over form one more
                   // group.
    Counts group_sizes;
    int64_t group_count;
  } by_block;

  struct ByTensor {
    bool finds_scale, encodes;  // Either half may be left out.
    Counts batch;               // Only the first batch[0] * rows_per_entry rows set the scale.
    int64_t rows_per_entry;
    // Where it finds none, the scale may be this one times the factor. That is then stored too.
    const uint8_t* given_scale = nullptr;
    float given_factor = 1;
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
