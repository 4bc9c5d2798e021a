// The GEMM micro-kernel for many rows of x. gemm/kernels.h has its contract.
#pragma once

#include <type_traits>

#include "cpu_ops/isa/common/widen_kernels.h"

namespace genai_ops::cpu {
namespace {

// Fetches a few rows of the next strip. Call it once for every kTileUnroll words: in one burst the
// fetches would stall the multiplications.
template <Blocking kBlocking>
GENAI_INLINE void fetch_some(Strip& w) {
  constexpr int kRows = ceil_div(kBlocking.strip_rows * kTileUnroll, kBlocking.strip_words);
  constexpr int kSteps = kBlocking.strip_words * kBlocking.elements_per_word / kStep;
  for (int i = 0; i < kRows && w.count > 0; ++i, ++w.first, --w.count) {
    const uint8_t* const row = w.rows.row(w.first);
    const int64_t step_bytes = w.rows.step_bytes;
    GENAI_UNROLL
    for (int step = 0; step < kSteps; ++step) prefetch_l2(row + step * step_bytes);
    if (step_bytes != 2 * kCacheLine) continue;  // A step of bf16 spans two lines.
    GENAI_UNROLL
    for (int step = 0; step < kSteps; ++step) prefetch_l2(row + step * step_bytes + kCacheLine);
  }
}

// Scales the sums of one block of K into args.sums: those of kCount columns, from `column` on.
template <class Isa, int kCount, int kPanels, int kColumns>
GENAI_INLINE void add_scaled(const TileArgs& args,
                             const typename Isa::F32 (&sums)[kPanels][kColumns],
                             int64_t column = 0) {
  using F32 = typename Isa::F32;
  const DepthScales scales = args.scales;
  const float* const x_scales = scales.x + args.block * scales.x_stride;
  const int64_t w_offset = args.block * scales.w_bytes, stride = args.sums_stride;
  float* const first = args.sums;
  const auto add_all = [&](auto earlier) {
    GENAI_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int64_t j = column + i;
      const F32 w_scale = splat<F32>(load<float>(scales.w[j] + w_offset));
      GENAI_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        float* const out = first + p * stride + j * Isa::kLanes;
        const F32 scale = load<F32>(x_scales + p * Isa::kLanes) * w_scale;
        store(out, Isa::fma(sums[p][j], scale, earlier(out)));
      }
    }
  };
  if (args.accumulate) return add_all([](const float* out) { return load<F32>(out); });
  add_all([](const float*) { return F32{}; });
}

// Lanes run along the rows of x and w is broadcast, so w is never transposed, however it is stored.
template <class Engine, Blocking kBlocking, int kPanels>
void tile(TileArgs& args) {
  using Words = typename Engine::Words;
  using Lane = std::conditional_t<Engine::kInteger, uint32_t, float>;
  constexpr int kLanes = kBlocking.lanes, kColumns = kBlocking.strip_rows;
  const int64_t panel_words = args.x_stride;
  Words sums[kPanels][kColumns] = {};

  const Word* x = args.x;
  for (const Word *w = args.w, *end = w + args.words; w < end;) {
    fetch_some<kBlocking>(args.next_w);
    // Unrolled, this loop is slower on Skylake.
#pragma GCC unroll 1
    for (int k = 0; k < kTileUnroll; ++k, ++w, x += kLanes) {
      Words panel[kPanels];
      GENAI_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        panel[p] = load<Words>(x + p * panel_words);
        prefetch_l1(x + p * panel_words + 8 * kCacheLine / sizeof(Word));
      }
      GENAI_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        const Words weight = splat<Words>(load<Lane>(w + j * kBlocking.strip_stride()));
        GENAI_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          sums[p][j] = Engine::multiply_add(panel[p], weight, sums[p][j]);
        }
      }
    }
  }
  if constexpr (!Engine::kInteger) {
    if (args.scales.x) return add_scaled<typename Engine::Isa, kColumns>(args, sums);
  }
  const bool accumulate = args.accumulate;
  GENAI_UNROLL
  for (int p = 0; p < kPanels; ++p) {
    float* out = args.sums + p * args.sums_stride;
    GENAI_UNROLL
    for (int j = 0; j < kColumns; ++j, out += kLanes) {
      store(out, accumulate ? load<Words>(out) + sums[p][j] : sums[p][j]);
    }
  }
}

}  // namespace
}  // namespace genai_ops::cpu
