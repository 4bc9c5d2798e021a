// The GEMM micro-kernel for a panel or two of x. gemm/kernels.h has its contract.
//
// The vector units widen one step of w while the tiles multiply the step before. Two steps take
// 8 KiB, so they stay in L1 even when another hardware thread shares it.
#pragma once

#include "cpu_ops/isa/amx/tiles.h"

namespace genai_ops::cpu {
namespace {

template <class Engine, Dtype kType, int kPanels, bool kScaled>
void stream_with(const StreamArgs& args) {
  using Widener = typename Engine::template Widener<kType>;
  using Sizes = StepSizes<Engine, kType, Widener>;
  using Sums = Tiles<Engine, kPanels>;
  constexpr int64_t kTurns = Sizes::kWords / kSide, kRowsInTurn = kStripRows / kTurns;
  const Strip w = args.w;
  const int64_t whole_steps = w.depth / kStep, steps = ceil_div(w.depth, kStep);
  const int64_t rest = w.depth % kStep * size_of(kType), x_stride = args.x_stride;
  const int64_t lead = min<int64_t>(16, steps);  // How many steps ahead it fetches.
  const int64_t to_next_strip =
      kStripRows / kPackRows * w.rows.bundle_bytes - steps * w.rows.step_bytes;
  const Word* const x = args.x;
  const uint8_t* rows[kStripRows];
  for (int64_t i = 0; i < kStripRows; ++i) rows[i] = w.rows.row(w.first + min(i, w.count - 1));
  alignas(kCacheLine) Word widened[2][kStripRows][Sizes::kWords];

  const auto widen_rows = [&](int64_t step, int64_t first) __attribute__((always_inline)) {
    const int64_t offset = step * w.rows.step_bytes;
    if (step < whole_steps) {
      const int64_t ahead =
          offset + lead * w.rows.step_bytes + (step + lead < steps ? 0 : to_next_strip);
      GENAI_UNROLL
      for (int64_t i = 0; i < kRowsInTurn; ++i) {
        const uint8_t* const row = rows[first + i];
        for (int64_t line = 0; line < Sizes::kBytes; line += kCacheLine) {
          prefetch_l2(row + ahead + line);
        }
        widen_step<Engine, kType, Widener>(row + offset, widened[step & 1][first + i]);
      }
    } else if (step < steps) {
      for (int64_t i = first; i < first + kRowsInTurn; ++i) {
        widen_step<Engine, kType, Widener>(Padded<Sizes::kBytes>(rows[i] + offset, rest).bytes,
                                           widened[step & 1][i]);
      }
    }
    asm volatile("" : : "r"(widened) : "memory");
  };

  TileArgs totals{};
  totals.sums = args.sums, totals.sums_stride = args.sums_stride, totals.scales = args.scales;
  totals.block_words = totals.block_words_left = args.block_words;
  Avx512::F32 of_block[kPanels][kStripRows];
  BlockScaler<Engine, kPanels> scaler(totals, of_block);
  Sums::zero_sums();
  for (int64_t step = -1; step < steps; ++step) {
    GENAI_UNROLL
    for (int64_t turn = 0; turn < kTurns; ++turn) {
      if (step >= 0) {
        Sums::multiply(x + (step * kTurns + turn) * kTileWords, x_stride,
                       widened[step & 1][0] + turn * kSide, Sizes::kWords);
        if constexpr (kScaled) scaler.advance();
      }
      widen_rows(step + 1, turn * kRowsInTurn);
    }
  }
  kScaled ? scaler.finish() : Sums::store_sums(args.sums, args.sums_stride);
}

template <class Engine, Dtype kType, int kPanels>
void stream(const StreamArgs& args) {
  if constexpr (is_fp8(kType)) {
    if (args.scales.x) return stream_with<Engine, kType, kPanels, true>(args);
  }
  stream_with<Engine, kType, kPanels, false>(args);
}

}  // namespace
}  // namespace genai_ops::cpu
