// Runs a mixed-input GEMM in one of three ways: on our skinny kernel, on a library's tile that
// reads the codes in place, or as GEMMs of bf16 on widened chunks of W.
#pragma once

#include "gpu_ops/gemm/parts.h"
#include "gpu_ops/mixed/kernels.h"

namespace genai_ops::gpu {

// The choices. The second widens as few rows at once as it ever does.
inline constexpr const char *kMixedSkinny = "mixed_skinny", *kMixedWiden = "mixed_widen";

struct LibraryGemms {
  void (*dense)(const Queue&, const GemmProblem&);
  // For one GEMM with no groups, whose rows are aligned. It says whether it has a tile for that.
  bool (*tiled)(const Queue&, const GemmProblem&);
};

void mixed_gemm(const Queue& queue, const GemmProblem& problem, const LibraryGemms& library);

}  // namespace genai_ops::gpu
