// What the kernels for Hopper and the portable ones share in going from a block's number to its
// results.
#pragma once

#include "core/problems.h"

namespace genai_ops::cutlass_ops {

// y = ((sum * factor) * x_scale) * w_scale + bias. The factor is 1 wherever there are scales.
struct Epilogue {
  float factor;
  Dtype y_dtype, bias_dtype;
};

// Slices of K that different blocks take. split_k.h adds them up.
struct SplitK {
  uint32_t slices, steps;  // The last slice may have fewer steps.
  void* sums;
  unsigned long long* counters;  // One for each warp's share of each tile.
};

inline constexpr int64_t kMostSlices = 128;

template <class Index>
struct TilePlace {
  Index down, across;
};

// Tiles sweep along N in panels of `panel` along M, so that those that run together share their
// operands in L2.
template <class Index>
constexpr TilePlace<Index> place_of(Index index, Index down, Index across, Index panel) {
  const Index top = index / across / panel * panel, rest = index - top * across;
  const Index height = down - top < panel ? down - top : panel;
  return {top + rest % height, rest / height};
}

}  // namespace genai_ops::cutlass_ops
