// A warp's epilogue: scales its sums, adds the bias, and stores them in any type and at any
// alignment. It meets no other warp.
#pragma once

#include "cutlass_ops/async_copy.h"
#include "cutlass_ops/hopper/scheduler.h"
#include "cutlass_ops/hopper/tma.h"
#include "cutlass_ops/vectors.h"

namespace genai_ops::cutlass_ops {

// Each warp fills one box while TMA reads its other.
struct ResultBuffers {
  static constexpr int kWarps = 8, kBoxBytes = 16 * 64 * 2;

  alignas(1024) uint8_t boxes[kWarps][2][kBoxBytes];
};

// The scale and the bias of 32 rows of B, on their way from the lanes that loaded them.
using FactorBuffers = float2[ResultBuffers::kWarps][gpu::kWave];

// A warp has 16 rows in each band of A, by all of B's. Of each 8 of B, lane l has the sums of rows
// 2 * (l % 4) and the next with row l / 4 of the 16, and then those with the row 8 below.
template <Family kFamily, Tile kTile>
class Results {
  static constexpr bool kSwap = kTile.swap, kBlockScaled = kFamily == Family::blockwise;
  static constexpr int kA = kSwap ? kTile.n : kTile.m, kB = kSwap ? kTile.m : kTile.n;
  static constexpr int kBand = 16 * kTile.warps(), kBands = kA / kBand;
  static constexpr int kBoxB = kTile.stored_b_rows(), kBoxRows = kTile.y_box().rows;
  static constexpr int kBoxWidth = kTile.y_box().bytes;

 public:
  static constexpr int kSums = kBands * kB / 2;

  // `warp` counts all that multiply. This starts to load the scales and the bias.
  GENAI_DEVICE Results(const Epilogue& epilogue, const Scheduler<kTile>& scheduler,
                       const Task& task, int warp)
      : epilogue_(epilogue),
        group_(scheduler.group()),
        extent_(scheduler.extent()),
        warp_(warp),
        a_((kSwap ? task.column : task.row) + warp % kTile.warps() * 16),
        b_(kSwap ? task.row : task.column) {
    const GemmGroup operands = group_.operands;  // One wait for all of its fields.
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      of_a_[i] = factors<!kSwap>(operands, a_ + i / 2 * kBand + i % 2 * 8 + lane() / 4);
    }
#pragma unroll
    for (int i = 0; i < kB; i += gpu::kWave)
      of_b_[i / gpu::kWave] = factors<kSwap>(operands, b_ + i + lane());
  }

  GENAI_DEVICE bool exist() const { return exists(a_, b_); }

  // `turn` says which of the warp's boxes is next.
  template <class Sum>
  GENAI_DEVICE void store(const Sum* sums, ResultBuffers& buffers, FactorBuffers& factor_buffers,
                          uint32_t& turn) const {
    float2* const passed = factor_buffers[warp_];
    if (epilogue_.y_dtype == Dtype::f32) return store_wide(sums, buffers.boxes[warp_][0], passed);
#pragma unroll
    for (int first = 0; first < kBands * kB; first += kBoxB) {
      const uint32_t a = a_ + first / kB * kBand, b = b_ + first % kB;
      if (!exists(a, b)) continue;
      uint8_t* const box = buffers.boxes[warp_][turn ^= 1];
      if (lane() == 0) tma::wait_for_stores<1>();
      // Threads that store for themselves start no group, so one of TMA's could stay the latest.
      if (lane() == 0 && !extent_.has_y_map) tma::wait_for_stores<0>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBoxB; i += 16) {
        float y[8];
        finish(y, sums, first + i, passed);
        stage(box, i, y);
      }
      tma::publish();
      __syncwarp();
      const uint32_t row = kSwap ? b : a, column = kSwap ? a : b;
      if (!extent_.has_y_map) {
        copy_out<uint16_t, kBoxRows, kBoxWidth>(box, row, column);
      } else if (lane() == 0) {
        tma::store(group_.maps.y, 2 * column, row, shared_address(box));
      }
    }
  }

 private:
  GENAI_DEVICE static uint32_t lane() { return threadIdx.x % gpu::kWave; }

  GENAI_DEVICE bool exists(uint32_t a, uint32_t b) const {
    return (kSwap ? b : a) < extent_.m && (kSwap ? a : b) < extent_.n;
  }

  template <bool kOfX>
  GENAI_DEVICE Factors factors(const GemmGroup& operands, uint32_t row) const {
    return kOfX ? Factors::of_x<kBlockScaled>(operands, epilogue_, row)
                : Factors::of_w<kBlockScaled>(operands, epilogue_, row);
  }

  // The lane's results for 16 rows of B. `first` counts on through B's rows in every band.
  template <class Sum>
  GENAI_DEVICE void finish(float (&y)[8], const Sum* sums, int first, float2* passed) const {
    const int band = first / kB, b = first % kB;
    if (b % gpu::kWave == 0) {
      const Factors& own = of_b_[b / gpu::kWave];
      __syncwarp();
      passed[lane()] = {own.scale, kSwap ? 0 : own.bias(epilogue_)};
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 two = reinterpret_cast<float4*>(passed + b % gpu::kWave + i / 4 * 8)[lane() % 4];
      const float scale = i % 2 ? two.z : two.x, bias = i % 2 ? two.w : two.y;
      const Factors& of_a = of_a_[2 * band + i / 2 % 2];
      const Sum sum = sums[first / 2 + i];
      y[i] = kSwap ? result_of<kBlockScaled>(sum, scale, of_a.scale, of_a.bias(epilogue_))
                   : result_of<kBlockScaled>(sum, of_a.scale, scale, bias);
    }
  }

  // As four matrices of 8 by 8. Each lane gives the address of one row of one of them.
  GENAI_DEVICE void stage(uint8_t* box, int first_b, const float (&y)[8]) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = rounded_pair(epilogue_.y_dtype, y[2 * i], y[2 * i + 1]);
    const uint32_t a = lane() & 8, b = first_b + lane() / 16 * 8;
    const uint32_t offset = ((kSwap ? b : a) + lane() % 8) * kBoxWidth + 2 * (kSwap ? a : b);
    const uint32_t to = shared_address(box) + tma::swizzled(offset, kBoxWidth);
#define GENAI_STMATRIX(order)                                             \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" order                      \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),           \
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) \
               : "memory")
    if constexpr (kSwap) {
      GENAI_STMATRIX(".trans");
    } else {
      GENAI_STMATRIX("");
    }
#undef GENAI_STMATRIX
  }

  // In TMA's place. Neighbouring lanes store neighbouring results.
  template <class Bits, int kRows, int kRowBytes>
  GENAI_DEVICE void copy_out(const uint8_t* box, uint32_t row, uint32_t column) const {
    constexpr int kColumns = kRowBytes / sizeof(Bits);
    const Matrix y = group_.operands.y;
    const uint32_t count = min(extent_.m - row, kRows) * kColumns;
#pragma unroll 1
    for (uint32_t i = lane(); i < count; i += gpu::kWave) {
      const uint32_t own = column + i % kColumns;
      const Bits bits = read<Bits>(box + tma::swizzled(i * sizeof(Bits), kRowBytes));
      if (own < extent_.n) write(y.row(row + i / kColumns), own, bits);
    }
  }

  // fp32 results go 16 by 16, and never through TMA.
  template <class Sum>
  GENAI_DEVICE void store_wide(const Sum* sums, uint8_t* box, float2* passed) const {
    constexpr int kRowBytes = 16 * sizeof(float);
#pragma unroll
    for (int first = 0; first < kBands * kB; first += 16) {
      const uint32_t a = a_ + first / kB * kBand, b = b_ + first % kB;
      if (!exists(a, b)) continue;
      float y[8];
      finish(y, sums, first, passed);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t in_a = i / 2 % 2 * 8 + lane() / 4, in_b = i / 4 * 8 + lane() % 4 * 2 + i % 2;
        const uint32_t offset = (kSwap ? 16 * in_b + in_a : 16 * in_a + in_b) * sizeof(float);
        write(box + tma::swizzled(offset, kRowBytes), 0, y[i]);
      }
      __syncwarp();
      copy_out<float, 16, kRowBytes>(box, kSwap ? b : a, kSwap ? a : b);
    }
  }

  const Epilogue& epilogue_;
  const Group& group_;
  const Extent& extent_;
  int warp_;
  uint32_t a_, b_;  // The warp's first rows, within the group.
  Factors of_a_[2 * kBands], of_b_[ceil_div(kB, gpu::kWave)];
};

}  // namespace genai_ops::cutlass_ops
