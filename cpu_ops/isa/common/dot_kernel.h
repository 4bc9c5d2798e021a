// The GEMM micro-kernel for a few rows of x. gemm/kernels.h has its contract.
#pragma once

#include "cpu_ops/isa/common/widen_kernels.h"

namespace genai_ops::cpu {
namespace {

// The running sums of kRows rows of x against kColumns rows of w.
template <class Engine, int kRows, int kColumns>
struct DotSums {
  using Words = typename Engine::Words;

  Words sums[kRows][kColumns];

  template <class Sizes, class Widener>
  GENAI_INLINE void add_step(Widener& widener, const Word* x, int64_t x_stride,
                             const uint8_t* const* w, int64_t offset) {
    for (int part = 0; part < Sizes::kParts; ++part) {
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        Words weights[Widener::kVectors];
        widener(w[j] + offset + part * Sizes::kPartBytes, weights);
        GENAI_UNROLL
        for (int v = 0; v < Widener::kVectors; ++v) {
          GENAI_UNROLL
          for (int i = 0; i < kRows; ++i) {
            const Word* words =
                x + i * x_stride + part * Sizes::kPartWords + v * Engine::Isa::kLanes;
            sums[i][j] = Engine::multiply_add(load<Words>(words), weights[v], sums[i][j]);
          }
        }
      }
    }
  }

  // Scales the sums of one block of K into `totals`, and starts again from zero.
  GENAI_INLINE void move_block(const DepthScales& scales, int64_t block, int64_t column,
                               DotSums& totals) {
    GENAI_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const Words w_scale =
          splat<Words>(load<float>(scales.w[column + j] + block * scales.w_bytes));
      GENAI_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Words scale = w_scale * scales.x[block * scales.x_stride + i];
        totals.sums[i][j] = Engine::Isa::fma(sums[i][j], scale, totals.sums[i][j]);
        sums[i][j] = Words{};
      }
    }
    asm("" : "+m"(totals));  // The registers are for the running sums.
  }
};

template <class Engine, Dtype kType, int kRows, class Widener>
GENAI_INLINE void dot_with(const DotArgs& args, Widener& widener) {
  using Words = typename Engine::Words;
  using Sizes = StepSizes<Engine, kType, Widener>;
  // Widening needs about eight registers of its own.
  constexpr int kColumns =
      kRows * kDotColumns + 8 <= Engine::Isa::kRegisters ? kDotColumns : kDotColumns / 2;
  const Strip w = args.w;
  const int64_t x_stride = args.x_stride;
  const int64_t steps = w.depth / kStep, rest = w.depth % kStep * size_of(kType);
  // The next bundle is fetched meanwhile. One of bytes with no gaps goes in the order of its
  // addresses, which memory serves fastest. A packed one is read in that order too, so its lead
  // need not be a whole bundle, and is tuned for each instruction set.
  const bool in_order = kColumns == kPackRows && w.rows.bundle_bytes == kPackRows * w.depth;
  const int64_t next_row_bytes = in_order ? Sizes::kBytes : w.rows.row_bytes;
  const int64_t next_step_bytes = in_order ? kPackRows * Sizes::kBytes : w.rows.step_bytes;
  const bool is_one_stream = w.rows.step_bytes == kPackRows * Sizes::kBytes &&
                             w.rows.row_bytes == Sizes::kBytes && (in_order || !args.leads.l2);
  const int64_t lead = is_one_stream ? args.leads.l2 : w.rows.bundle_bytes;
  const int64_t near_lead = is_one_stream ? args.leads.l1 : Leads{}.l1;
  const bool scaled = is_fp8(kType) && args.scales.x;

  for (int64_t first = 0; first < w.count; first += kColumns) {
    const uint8_t* rows[kColumns];
    GENAI_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      rows[j] = w.rows.row(w.first + min(first + j, w.count - 1));
    }
    DotSums<Engine, kRows, kColumns> dots{}, totals{};
    const uint8_t* next = rows[0] + lead;
    const Word* x = args.x;
    int64_t offset = 0;
    [[maybe_unused]] int64_t block = 0, block_left = scaled ? args.block_steps : -1;
    for (int64_t step = 0; step < steps; ++step) {
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        GENAI_UNROLL
        for (int64_t line = 0; line < Sizes::kBytes; line += kCacheLine) {
          if (lead) prefetch_l2(next + j * next_row_bytes + line);
          prefetch_l1(rows[j] + offset + line + near_lead);
        }
      }
      dots.template add_step<Sizes>(widener, x, x_stride, rows, offset);
      x += Sizes::kWords;
      next += next_step_bytes;
      offset += w.rows.step_bytes;
      if constexpr (is_fp8(kType)) {
        if (--block_left) continue;
        dots.move_block(args.scales, block++, first, totals);
        block_left = args.block_steps;
      }
    }
    if (rest) {
      alignas(kCacheLine) uint8_t ends[kColumns][Sizes::kBytes] = {};
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        std::memcpy(ends[j], rows[j] + offset, rest);
        rows[j] = ends[j];
      }
      dots.template add_step<Sizes>(widener, x, x_stride, rows, 0);
    }
    if constexpr (is_fp8(kType)) {
      if (scaled && (rest || block_left < args.block_steps)) {
        dots.move_block(args.scales, block, first, totals);
      }
    }
    GENAI_UNROLL
    for (int i = 0; i < kRows; ++i) {
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const Words sums = scaled ? totals.sums[i][j] : dots.sums[i][j];
        store(args.sums + i * args.sums_stride + first + j,
              reduce(sums, [](Words a, Words b) { return a + b; }));
      }
    }
  }
}

template <class Engine, Dtype kType, int kRows>
void dot(const DotArgs& args) {
  typename Engine::template Widener<kType> widener;
  dot_with<Engine, kType, kRows>(args, widener);
}

}  // namespace
}  // namespace genai_ops::cpu
