// What an instruction set supplies for embedding lookups.
#pragma once

#include "core/tbe.h"

namespace genai_ops::cpu {

// The row widths of production models. Each gets a pooling kernel of its own.
inline constexpr int kCommonWidths[] = {4,   24,  32,  36,  64,  72,  96,  124, 128,
                                        252, 256, 320, 384, 508, 512, 576, 768, 1024};
inline constexpr int kInt4Widths[] = {32,  56,  64,  96,  120, 128, 248,
                                      256, 320, 384, 512, 576, 768, 1024};

// Rows of one table, in the order of their indices.
struct TableRows {
  const uint8_t* const* at;  // `ahead` more follow the last, to prefetch.
  int64_t ahead;
  int dim;
  TableFp8 fp8;
};

struct Bags {
  TableRows rows;
  const float* weights;    // One for each row, or null.
  const int64_t* offsets;  // Into the rows: one for each bag, and one for the end.
  int64_t count;
};

// The floats between one bag's sums and the next's.
constexpr int64_t sums_stride(int64_t dim) { return round_up(dim, 16); }

using PoolKernel = void (*)(const Bags&, float* sums);
// Writes a row of y for each of `count` rows.
using CopyKernel = void (*)(const TableRows&, int64_t count, Matrix y);

struct TbeKernels {
  PoolKernel (*pool)(RowFormat, int dim);
  CopyKernel (*copy)(RowFormat, int dim, Dtype y_dtype);  // Null for rows shorter than a vector.
  // Rounds each bag's sums, or their means.
  void (*finish)(const Bags&, const float* sums, bool takes_mean, Matrix y, Dtype y_dtype);
  // The fewest rows to prefetch. A wide row is summed in spans, and shorter spans need more.
  int fewest_ahead;
};

}  // namespace genai_ops::cpu
