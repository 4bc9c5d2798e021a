// What the families with a 4-bit W add to CUTLASS's mixed-input loop: their scales, and the
// decoding of codes into WGMMA's registers. The loop's own has one scale for each 64 of K, and no
// e2m1.
#pragma once

#include "cutlass_ops/hopper/scheduler.h"
#include "cutlass_ops/hopper/tma.h"
#include "gpu_ops/mixed/decode.h"

namespace genai_ops::cutlass_ops {

// A step's scales for one row of W: two with their zeros for INT4, or four for e2m1.
template <Dtype kElement>
struct alignas(16) RowScales {
  static constexpr int kCount = kElement == Dtype::i4 ? 2 : 4, kDepth = kMixedDepth / kCount;

  GENAI_DEVICE gpu::Affine of_run(int run) const {
    if constexpr (kElement == Dtype::i4) return {values[run / 2 * 2], values[run / 2 * 2 + 1]};
    return {values[run], 0};
  }

  float values[4];
};

// One warp reads a step's scales for every row of a tile. Past any edge it reads those at the edge.
template <Dtype kElement>
class ScaleLoader {
  using Row = RowScales<kElement>;
  static constexpr int kOwnRows = kMixedRows / gpu::kWave;

 public:
  GENAI_DEVICE ScaleLoader(const Coding& coding, const Extent& extent, uint32_t column,
                           uint32_t step)
      : coding_(coding) {
#pragma unroll
    for (int j = 0; j < Row::kCount; ++j) {
      const uint32_t block =
          coding.block.quotient(min(step * kMixedDepth + j * Row::kDepth, extent.k - 1));
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        bits_[i][j] =
            gpu::ScaleBits::of<kElement>(coding, min(column + row(i), extent.n - 1), block);
      }
    }
  }

  GENAI_DEVICE void store(Row* rows) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      Row own;
#pragma unroll
      for (int j = 0; j < Row::kCount; ++j) {
        const auto affine = gpu::Affine::of<kElement>(coding_, bits_[i][j]);
        own.values[j * 4 / Row::kCount] = affine.scale;
        if (kElement == Dtype::i4) own.values[2 * j + 1] = affine.zero;
      }
      rows[row(i)] = own;
    }
  }

 private:
  GENAI_DEVICE static uint32_t row(int own) { return own * gpu::kWave + threadIdx.x % gpu::kWave; }

  const Coding& coding_;
  gpu::ScaleBits bits_[kOwnRows][Row::kCount];
};

// A lane's share of a step of W. Of each run of 16, lane l has codes 2 * (l % 4), the next, and the
// two that are 8 on; in row l / 4 of its warp's 16, and in the row 8 below.
template <Dtype kElement>
class Fragment {
  static constexpr int kRuns = kMixedDepth / kMixedBlockUnit, kRowBytes = kMixedDepth / 2;

 public:
  GENAI_DEVICE Fragment(const uint8_t* codes, const RowScales<kElement>* scales)
      : all_codes_(codes), all_scales_(scales) {}

  GENAI_DEVICE void load(int stage) {
    const uint32_t thread = threadIdx.x - kWarpgroup, byte = thread % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t row =
          stage * kMixedRows + thread / gpu::kWave * 16 + thread % gpu::kWave / 4 + 8 * i;
      scales_[i] = all_scales_[row];
#pragma unroll
      for (int run = 0; run < kRuns; run += 2) {
        const uint4 words =
            read<uint4>(all_codes_ + tma::swizzled(row * kRowBytes + 8 * run, kRowBytes));
        codes_[i][run] = __byte_perm(words.x, words.y, 0x40 + 0x11 * byte);
        codes_[i][run + 1] = __byte_perm(words.z, words.w, 0x40 + 0x11 * byte);
      }
    }
  }

  // Register `index` of the four that a WGMMA takes.
  GENAI_DEVICE uint32_t decoded(int run, int index) const {
    return gpu::decoded_pair<kElement>(codes_[index % 2][run], index / 2,
                                       scales_[index % 2].of_run(run));
  }

 private:
  const uint8_t* all_codes_;
  const RowScales<kElement>* all_scales_;
  uint32_t codes_[2][kRuns];
  RowScales<kElement> scales_[2];
};

}  // namespace genai_ops::cutlass_ops
