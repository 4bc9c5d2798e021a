// Picks a row of a tile table.
#pragma once

#include <cstring>
#include <span>

#include "gpu_ops/gemm/parts.h"

namespace genai_ops::gpu {

// A family's rows go from small to large. Of those that can run the problem and make at least their
// `min_tiles` tiles of it, the first whose `max_m` is not passed wins, or else the last. The row
// named `choice` wins wherever it can run.
template <class Row, class CanRun>
const Row* best_row(std::span<const Row> rows, const Outline& p, const char* choice,
                    const CanRun& can_run) {
  const Row* best = nullptr;
  for (const Row& row : rows) {
    if (!can_run(row)) continue;
    if (!std::strcmp(row.name, choice)) return &row;
    const int64_t tiles = ceil_div(p.m, row.tile.m) * ceil_div(p.n, row.tile.n) * p.groups;
    if (tiles >= row.min_tiles && !(best && p.m <= best->max_m)) best = &row;
  }
  return best;
}

// Whether the libraries' block-scaled kernels can take the scales, spread out to 1 x 128 for X and
// 128 x 128 for W.
constexpr bool has_whole_blocks(const Outline& p) {
  return p.blocks.depth % kGroupwiseSide == 0 &&
         (p.blocks.w_rows % kGroupwiseSide == 0 || p.blocks.w_rows >= p.n);
}
inline constexpr ScaleBlocks kGroupwiseBlocks{1, kGroupwiseSide, kGroupwiseSide};

}  // namespace genai_ops::gpu
