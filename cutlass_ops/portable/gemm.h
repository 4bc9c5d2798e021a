// Our own GEMM on mma.sync, for any NVIDIA GPU since sm_80. It takes every problem: it is all that
// other GPUs than Hopper have, and there it does what no instance can, and decoding without FP8 X.
#pragma once

#include <span>

#include "core/groups.h"
#include "cutlass_ops/tiling.h"
#include "gpu_ops/gemm/parts.h"

namespace genai_ops::cutlass_ops {

// A warp has `w_fragments` of 16 rows of W by `x_fragments` of 8 rows of X, and takes 64 bytes of
// each row of W from every stage. The warps lie along N, M and K.
struct Tiling {
  int w_fragments, x_fragments;
  int warps_n, warps_m, warps_k;
  int stages;
  int resident_threads;  // That a multiprocessor must have registers for.

  static constexpr int kStepBytes = 64;

  constexpr int m() const { return 8 * x_fragments * warps_m; }
  constexpr int n() const { return 16 * w_fragments * warps_n; }
  constexpr int k(Dtype w_dtype) const { return kStepBytes * warps_k / size_of(w_dtype); }
  constexpr int threads() const { return 32 * warps_n * warps_m * warps_k; }
  // Whether a warp has the registers for a second set of sums, over one step. It needs them for
  // block scales, and to add FP8 products with all of fp32's bits.
  constexpr bool has_room() const { return w_fragments * x_fragments <= 16; }

  // A stage has the rows of W, then those of X, and then for each warp along K the block scales.
  constexpr int stage_bytes(Dtype x_dtype, Dtype w_dtype, bool block_scaled) const {
    return bytes_of(w_dtype, n() * k(w_dtype)) + bytes_of(x_dtype, m() * k(w_dtype)) +
           (block_scaled ? warps_k * (n() + m()) * sizeof(float) : 0);
  }
};

// Its loads wait in shared memory and not in registers, so each block has 40 KiB of W in flight.
// 640 threads leave 96 registers for each.
inline constexpr Tiling kDecoding{1, 2, 2, 1, 4, 6, 640};
// Two blocks fit in Ada's shared memory, unless X is twice as wide as W.
inline constexpr Tiling kMedium{4, 4, 2, 2, 1, 3, 256}, kLarge{4, 8, 2, 2, 1, 3, 256};

struct PortableWork {
  GroupedGemm gemm;
  float factor;
  SplitK split;
  int32_t* clamp_flag;
};

using PortableKernel = void (*)(PortableWork);

// For a staged GEMM. There is a unit for decoding, and one for the other tilings.
PortableKernel decoding_kernel(const GroupedGemm& gemm);
PortableKernel medium_kernel(const GroupedGemm& gemm);
PortableKernel large_kernel(const GroupedGemm& gemm);

struct PortableRow {
  const char *name, *choice;  // Of its unit, and for a caller who wants this very tiling.
  Tiling tiling;
  PortableKernel (*kernel)(const GroupedGemm&);
};

inline constexpr PortableRow kPortableRows[] = {
    {"decode", "portable_16x32", kDecoding, decoding_kernel},
    {"pipelined", "portable_64x128", kMedium, medium_kernel},
    {"pipelined", "portable_128x128", kLarge, large_kernel}};

// The nearest form that the kernels read.
constexpr gpu::InputForm portable_form(const gpu::GemmShape& p) {
  const ScaleBlocks blocks = p.blocks.depth ? p.blocks : ScaleBlocks{};
  const bool as_given =
      p.x_dtype == Dtype::i8 || p.x_dtype == Dtype::f16 ||
      (p.w_dtype == Dtype::e4m3fn &&
       (p.x_dtype == Dtype::e4m3fn || (p.x_dtype == Dtype::bf16 && !blocks.depth)));
  return as_given ? gpu::InputForm{p.x_dtype, p.w_dtype, blocks, false, true}
                  : gpu::InputForm{Dtype::bf16, Dtype::bf16, blocks, false, true};
}

// Runs one part of a staged GEMM, in at most `most_blocks`, unless that is 0.
void portable_gemm(const gpu::Queue& queue, const PortableRow& row, const GroupedGemm& gemm,
                   float factor, int64_t slices, int64_t most_blocks);

}  // namespace genai_ops::cutlass_ops
