// One warp's share of a tile. W is the instruction's A, so that X can have as few as 8 rows.
#pragma once

#include <type_traits>

#include "cutlass_ops/portable/mma.h"
#include "cutlass_ops/portable/stages.h"
#include "cutlass_ops/vectors.h"

namespace genai_ops::cutlass_ops {

template <Tiling kT, Dtype kXType, Dtype kWType, bool kBlockScaled>
struct WarpTile {
  using Layout = StageLayout<kT, kXType, kWType, kBlockScaled>;
  using Sum = std::conditional_t<kXType == Dtype::i8, int32_t, float>;
  static constexpr int kW = kT.w_fragments, kX = kT.x_fragments, kRun = 2 * kW;
  static constexpr int kSums = kW * kX * 4;
  static constexpr bool kIsMixed = kXType != kWType;
  static constexpr bool kWidens = kWType == Dtype::e4m3fn && (kIsMixed || !kMultipliesFp8);
  // The FP8 instruction adds with fewer bits than fp32 has.
  static constexpr bool kSumsEachStep =
      kBlockScaled || (kWType == Dtype::e4m3fn && !kWidens && kT.has_room());

  GENAI_DEVICE static uint32_t lane() { return threadIdx.x % gpu::kWave; }
  // Among the warps that have the same results, and among those that have the same part of K.
  GENAI_DEVICE static uint32_t along_k() { return threadIdx.x / gpu::kWave % kT.warps_k; }
  GENAI_DEVICE static uint32_t place() { return threadIdx.x / gpu::kWave / kT.warps_k; }
  GENAI_DEVICE static uint32_t first_row() { return place() % kT.warps_m * 8 * kX; }
  GENAI_DEVICE static uint32_t first_column() { return place() / kT.warps_m * 16 * kW; }

  // The registers of X for 32 bytes of W. Those of one fragment are one instruction's, or two's.
  GENAI_DEVICE static void load_x(uint2 (&b)[kX][1 + kWidens], const uint8_t* stage,
                                  uint32_t chunk) {
#pragma unroll
    for (int j = 0; j < kX; j += 2) {
      if constexpr (kIsMixed) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t row = first_row() + 8 * (j + i / 2) + lane() / 4;
          const uint32_t offset =
              Layout::template offset<true>(row, 2 * (chunk + i % 2) + lane() / 2 % 2);
          b[j + i / 2][i % 2] = reinterpret_cast<const uint2*>(stage + offset)[lane() % 2];
        }
      } else {
        const uint32_t row = first_row() + 8 * (j + lane() / 16) + lane() % 8;
        const uint4 words = load_matrices(
            shared_address(stage) + Layout::template offset<true>(row, chunk + lane() / 8 % 2));
        if constexpr (kWidens) {
          b[j][0] = widened(words.x), b[j][1] = widened(words.y);
          b[j + 1][0] = widened(words.z), b[j + 1][1] = widened(words.w);
        } else {
          b[j][0] = {words.x, words.y}, b[j + 1][0] = {words.z, words.w};
        }
      }
    }
  }

  GENAI_DEVICE static void multiply(Sum (&to)[kW][kX][4], const uint8_t* stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t chunk = 4 * along_k() + 2 * half;
      uint2 b[kX][1 + kWidens];
      load_x(b, stage, chunk);
#pragma unroll
      for (int i = 0; i < kW; ++i) {
        const uint32_t row = first_column() + 16 * i + lane() % 16;
        const uint4 words = load_matrices(shared_address(stage) +
                                          Layout::template offset<false>(row, chunk + lane() / 16));
#pragma unroll
        for (int part = 0; part < 1 + kWidens; ++part) {
          uint4 a = words;
          // A sum does not care in which order K comes, so a lane keeps its four neighbours.
          if constexpr (kWidens) {
            const uint2 top = widened(part ? words.z : words.x);
            const uint2 bottom = widened(part ? words.w : words.y);
            a = {top.x, bottom.x, top.y, bottom.y};
          }
#pragma unroll
          for (int j = 0; j < kX; ++j) mma<kWidens ? Dtype::bf16 : kWType>(to[i][j], a, b[j][part]);
        }
      }
    }
  }

  GENAI_DEVICE void add_step(const uint8_t* stage) {
    if constexpr (!kSumsEachStep) {
      multiply(sums, stage);
    } else {
      Sum step[kW][kX][4] = {};
      multiply(step, stage);
      const float* const w_scales = reinterpret_cast<const float*>(stage + Layout::kScalesStart) +
                                    along_k() * Layout::kScalesOfAStep;
      const float* const x_scales = w_scales + kT.n();
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const int run = i / (2 * kX), row = i % (2 * kX);
        const float scale = kBlockScaled ? x_scales[row_of(row)] * w_scales[column_of(run)] : 1;
        sum(sums, run, row) = fmaf(sum(step, run, row), scale, sum(sums, run, row));
      }
    }
  }

  // A lane has a run of neighbouring columns in each of 2 * kX rows.
  static constexpr int rows_down(int row) { return row / 2 * 8 + row % 2; }
  GENAI_DEVICE static uint32_t row_of(int row) {
    return first_row() + lane() % 4 * 2 + rows_down(row);
  }
  GENAI_DEVICE static uint32_t column_of(int run) {
    return first_column() + lane() / 4 * kRun + run;
  }
  GENAI_DEVICE static Sum& sum(Sum (&of)[kW][kX][4], int run, int row) {
    return of[run / 2][row / 2][run % 2 * 2 + row % 2];
  }

  // Into the first warp along K, in a fixed order. The whole block must call it.
  GENAI_DEVICE void add_across_warps(uint8_t* memory) {
    Sum* const own = reinterpret_cast<Sum*>(memory) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kSums; ++i) own[i * kT.threads()] = flat()[i];
    __syncthreads();
    if (along_k() > 0) return;
    using Wrapping = std::conditional_t<std::is_integral_v<Sum>, uint32_t, Sum>;
#pragma unroll
    for (int i = kSums; i < kT.warps_k * kSums; ++i) {
      flat()[i % kSums] += Wrapping(own[i % kSums * kT.threads() + i / kSums * gpu::kWave]);
    }
  }

  // `row` and `column` are the tile's first.
  GENAI_DEVICE void store(const GemmGroup& group, const Epilogue& epilogue, int64_t row,
                          int64_t column) {
    row += row_of(0), column += column_of(0);
    // Keeps the compiler from working out this thread's addresses before the main loop, where it
    // has no registers to spare.
    asm volatile("" : "+l"(row), "+l"(column));
    float x_scales[2 * kX], w_scales[kRun], biases[kRun];
#pragma unroll
    for (int i = 0; i < 2 * kX; ++i) {
      x_scales[i] = Factors::of_x<kBlockScaled>(group, epilogue, row + rows_down(i)).scale;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Factors factors = Factors::of_w<kBlockScaled>(group, epilogue, column + i);
      w_scales[i] = factors.scale, biases[i] = factors.bias(epilogue);
    }
    const int count = min(group.n - column, int64_t{kRun});
    const int64_t rows = group.m - row;
    const bool is_wide = epilogue.y_dtype == Dtype::f32;
    const Matrix y{group.y.row(row) + column * (is_wide ? 4 : 2), group.y.row_bytes};
    const bool is_aligned = (reinterpret_cast<uintptr_t>(y.data) | y.row_bytes) % (2 * kRun) == 0;
#pragma unroll
    for (int j = 0; j < 2 * kX; ++j) {
      if (rows_down(j) >= rows) continue;
      uint8_t* const to = y.row(rows_down(j));
      float values[kRun];
      gpu::Packed<kRun, 2> narrow;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        values[i] = result_of<kBlockScaled>(sum(sums, i, j), x_scales[j], w_scales[i], biases[i]);
        if (i % 2) narrow.words[i / 2] = rounded_pair(epilogue.y_dtype, values[i - 1], values[i]);
      }
      if (!is_wide && is_aligned && count == kRun) {
        narrow.store(to);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < count) is_wide ? write(to, i, values[i]) : write(to, i, uint16_t(narrow.get(i)));
      }
    }
  }

  GENAI_DEVICE Sum* flat() { return &sums[0][0][0]; }

  Sum sums[kW][kX][4] = {};
};

}  // namespace genai_ops::cutlass_ops
