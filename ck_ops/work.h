// What a GEMM's kernels are given. A block takes one tile of the result, over one slice of K.
#pragma once

#include "core/coding.h"
#include "core/problems.h"

namespace genai_ops::ck_ops {

// y = ((sum * factor) * x_scale) * w_scale + bias
struct Epilogue {
  float factor;
  Dtype y_dtype, bias_dtype;  // Results of int32 are the sums themselves.
};

// Up to `rows` of a group's rows, from `row` on. 2^scale_shift rows share a scale, and if that is
// more than one, then the whole band does.
constexpr GemmGroup band_of(GemmGroup group, int64_t row, int64_t rows, uint32_t scale_shift) {
  group.m = group.m - row < rows ? group.m - row : rows;
  group.x.data = group.x.row(row), group.y.data = group.y.row(row);
  group.x_scale.data += (row >> scale_shift) * group.x_scale.row_bytes;
  if (scale_shift) group.x_scale.row_bytes = 0;
  return group;
}

// Without a table, blocks sweep along N in panels of this many bands.
inline constexpr uint32_t kPanelBands = 4;

struct Work {
  constexpr uint32_t blocks() const { return tiles.value * slices; }

  const GemmGroup* table;  // Every band of every group, on the device: see table.h.
  Divisor tiles, across;   // In all, and along N. The tiles of the same rows are a band.
  uint32_t full_panels;
  Divisor last_panel;      // Its bands.
  uint32_t rows, columns;  // Of a tile: the instance's own, unless the operands' rows are huge.
  uint32_t slices;
  int32_t slice_k;
  uint32_t x_scale_shift, w_scale_shift;
  bool preshuffled, block_scaled;
  Dtype x_dtype, w_dtype;
  Epilogue epilogue;
  float*
      partial_sums;  // [slices, tiles, rows, columns], where K is split. Those of int8 are int32.
  GemmGroup whole;   // Staged. It is not read if there is a table.
  Coding x_coding, w_coding;  // Of a mixed-input GEMM.
};

}  // namespace genai_ops::ck_ops
