// What an instance's kernel is given.
#pragma once

#include "core/coding.h"
#include "cutlass_ops/tiling.h"

namespace genai_ops::cutlass_ops {

// The driver's description of a matrix to TMA, here always as rows of bytes.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

struct TensorMaps {
  TensorMap x, w, y;
};

// Each group is a GEMM of its own, so TMA itself keeps to the group's edges.
struct Group {
  TensorMaps maps;
  GemmGroup operands;
};
static_assert(sizeof(Group) % 128 == 0, "a kernel writes tensor maps at multiples of 128 bytes");

// M is 0 for a group with nothing to multiply.
struct alignas(16) Extent {
  uint32_t m, n, k;
  uint32_t has_y_map;  // Otherwise threads store the results themselves.
};

// TMA stores 16 bytes at a time, and has a limit on the stride.
GENAI_ANYWHERE inline Extent extent_of(const GemmGroup& group, Dtype y_dtype) {
  const int64_t start = reinterpret_cast<intptr_t>(group.y.data), stride = group.y.row_bytes;
  const bool has_y_map = y_dtype != Dtype::f32 && (start | stride | 2 * group.n) % 16 == 0 &&
                         stride >= 2 * group.n && stride < int64_t{1} << 40;
  const bool multiplies = group.n > 0 && group.k > 0;
  return {multiplies ? uint32_t(group.m) : 0, uint32_t(group.n), uint32_t(group.k), has_y_map};
}

struct Work {
  Group whole;  // These two are not read if there is a table.
  Extent extent;
  const Group* groups;  // The table, on the device.
  const Extent* extents;
  uint32_t group_count;
  uint32_t x_box_rows;     // Fewer than the tile's if X has no more.
  uint32_t x_scale_shift;  // 2^this rows of X share their block scales.
  Epilogue epilogue;
  SplitK split;
  Coding w_coding;  // Of a 4-bit W.
};

}  // namespace genai_ops::cutlass_ops
