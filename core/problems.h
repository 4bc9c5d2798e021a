// Problem descriptors: plain data that the core has validated, so a back end need not.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace genai_ops {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Rows of adjacent elements. No alignment is promised, not even the element's own.
struct Matrix {
  uint8_t* data;
  int64_t row_bytes;  // From one row to the next. Rows of an input may overlap.
};

// A packed FP8 weight is [ceil(N / kPackRows), ceil(K / kPackDepth), kPackRows, kPackDepth],
// padded with zeros: the rows that a kernel reads together are one aligned stream. Programs
// saved by torch.export hold this layout, so a different one needs a different op.
inline constexpr int64_t kPackRows = 4;
inline constexpr int64_t kPackDepth = 64;

// y[m, n] = (x[m, k] . w[n, k]^T) * x_scale[m] * w_scale[n] + bias[n]
struct GemmGroup {
  int64_t m, n, k;
  Matrix x, w, y;
  const uint8_t* x_scale;  // fp32; null means ones.
  const uint8_t* w_scale;  // fp32; null means ones.
  const uint8_t* bias;     // Null means zeros.
};

// Every GEMM op lowers to a list of groups that share their types.
struct GemmProblem {
  Dtype x_dtype, w_dtype, y_dtype, bias_dtype;
  bool w_packed;    // Then w.row_bytes is unused.
  bool quantize_x;  // Quantize each row of x to w_dtype first, with kDefaultAmaxFloor.
  bool fast_accum;  // Allows a GPU's reduced-precision accumulation.
  const GemmGroup* groups;
  int64_t group_count;
};

inline constexpr float kDefaultAmaxFloor = 1.0f / 512;

// For each row: scale = max(min(amax, *amax_cap), amax_floor) / largest, and q = x / scale.
struct QuantizeProblem {
  int64_t rows, columns;
  int64_t q_columns;  // At least `columns`; the rest is filled with zeros.
  Dtype x_dtype, q_dtype;
  Matrix x, q;
  float* scale;
  float amax_floor;
  const uint8_t* amax_cap;  // One fp32, or null.
  // One int64 for every `rows_per_matrix` rows, or null. Rows from there on count as zeros.
  const uint8_t* valid_rows;
  int64_t rows_per_matrix;
  const int64_t* seed;  // Asks for stochastic rounding; null rounds to nearest even.
};

// y = bf16(q * scale), with one scale a row.
struct DequantizeProblem {
  int64_t rows, columns;
  Dtype q_dtype;
  Matrix q, y;
  const uint8_t* scale;
};

}  // namespace genai_ops
