// A block's stages of K in shared memory, and the copies that fill them.
#pragma once

#include "cutlass_ops/async_copy.h"
#include "cutlass_ops/portable/gemm.h"

namespace genai_ops::cutlass_ops {

template <Tiling kT, Dtype kXType, Dtype kWType, bool kBlockScaled>
struct StageLayout {
  static constexpr int kDepth = kT.k(kWType), kBytes = kT.stage_bytes(kXType, kWType, kBlockScaled);
  static constexpr int kWRowBytes = bytes_of(kWType, kDepth), kXRowBytes = bytes_of(kXType, kDepth);
  static constexpr int kXStart = kT.n() * kWRowBytes, kScalesStart = kXStart + kT.m() * kXRowBytes;
  static constexpr int kScalesOfAStep = kT.n() + kT.m();

  // Where 16 bytes of a row lie. The rows that a warp reads at once fall in different banks. It
  // reads 16 bytes of eight, but 32 bytes of four where X is wider than W.
  template <bool kOfX>
  GENAI_DEVICE static uint32_t offset(uint32_t row, uint32_t chunk) {
    constexpr int kRowBytes = kOfX ? kXRowBytes : kWRowBytes;
    const uint32_t key = kRowBytes != kWRowBytes ? row % 4 * 2
                         : kRowBytes == 64       ? row / 2 % 4
                                                 : row % 8;
    return (kOfX ? kXStart : 0) + row * kRowBytes + (chunk ^ key) * 16;
  }

  // The row of W that a row of the stage holds. In this order, a lane's sums are of neighbouring
  // columns, which it stores at once.
  GENAI_DEVICE static constexpr uint32_t w_row(uint32_t row) {
    constexpr uint32_t kRun = 2 * kT.w_fragments;
    return row / (8 * kRun) * (8 * kRun) + row % 8 * kRun + row / 8 % kRun;
  }
};

// One thread's share of the copies for a tile. Rows past the edge keep whatever was there, for
// results that are never stored. Zeros follow the end of K.
template <Tiling kT, Dtype kXType, Dtype kWType, bool kBlockScaled>
class StageLoader {
  using Layout = StageLayout<kT, kXType, kWType, kBlockScaled>;

  template <bool kOfX>
  struct Operand {
    static constexpr int kRows = kOfX ? kT.m() : kT.n();
    static constexpr int kRowBytes = kOfX ? Layout::kXRowBytes : Layout::kWRowBytes;
    static constexpr int kChunks = kRowBytes / 16, kRowsAtOnce = kT.threads() / kChunks;
    static_assert(kRowsAtOnce % 8 == 0 && kRows % kRowsAtOnce == 0);

    GENAI_DEVICE static constexpr uint32_t source(uint32_t row) {
      return kOfX ? row : Layout::w_row(row);
    }

    GENAI_DEVICE Operand(const Matrix& matrix, int64_t first_row, int64_t rows, int64_t k,
                         uint32_t first_step)
        : stride(matrix.row_bytes) {
      const uint32_t row = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
      from = matrix.row(first_row + source(row)) + int64_t{first_step} * kRowBytes + chunk * 16;
      to = Layout::template offset<kOfX>(row, chunk);
      rows_left = min(rows - first_row, int64_t{kRows}) - source(row);
      // Staging leaves zeros after a row, up to 16 bytes.
      end_step = ceil_div(bytes_of(kOfX ? kXType : kWType, k) - chunk * 16, kRowBytes);
    }

    GENAI_DEVICE void load(uint32_t stage, uint32_t step) {
#pragma unroll
      for (int row = 0; row < kRows; row += kRowsAtOnce) {
        if (int(source(row)) >= rows_left) continue;
        copy_async<16>(stage + to + row * kRowBytes, from + source(row) * stride, step < end_step);
      }
      from += kRowBytes;
    }

    const uint8_t* from;
    int64_t stride;
    uint32_t to, end_step;
    int32_t rows_left;
  };

  // The scale of one row, for one of the warps along K.
  struct Scale {
    const uint8_t* from;
    int64_t stride;
  };
  static constexpr int kAllScales = kBlockScaled ? kT.warps_k * Layout::kScalesOfAStep : 1;
  static constexpr int kScales = ceil_div(kAllScales, kT.threads());

 public:
  GENAI_DEVICE StageLoader(const GemmGroup& group, const ScaleBlocks& blocks, int64_t row,
                           int64_t column, uint32_t first_step)
      : x_(group.x, row, group.m, group.k, first_step),
        w_(group.w, column, group.n, group.k, first_step) {
    if constexpr (kBlockScaled) {
      constexpr int kWarpDepth = Layout::kDepth / kT.warps_k;
      warp_steps_ = ceil_div(group.k, kWarpDepth), in_a_block_ = blocks.depth / kWarpDepth;
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        const int own = (i * kT.threads() + threadIdx.x) % Layout::kScalesOfAStep;
        const bool of_w = own < kT.n();
        const Scales scales = of_w ? group.w_scale : group.x_scale;
        const int64_t index =
            of_w ? min(column + own, group.n - 1) : min(row + own - kT.n(), group.m - 1);
        scales_[i] = {scales.at(index / (of_w ? blocks.w_rows : blocks.x_rows)),
                      scales.depth_bytes};
      }
    }
  }

  // Steps come in order.
  GENAI_DEVICE void load(uint32_t stage, uint32_t step) {
    w_.load(stage, step), x_.load(stage, step);
    if constexpr (kBlockScaled) {
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        const uint32_t index = i * kT.threads() + threadIdx.x;
        if (index >= kAllScales) continue;
        const uint32_t own = step * kT.warps_k + index / Layout::kScalesOfAStep;
        copy_async<4>(stage + Layout::kScalesStart + 4 * index,
                      scales_[i].from + own / in_a_block_ * scales_[i].stride, own < warp_steps_);
      }
    }
  }

 private:
  Operand<true> x_;
  Operand<false> w_;
  Scale scales_[kScales];
  uint32_t warp_steps_, in_a_block_;
};

}  // namespace genai_ops::cutlass_ops
