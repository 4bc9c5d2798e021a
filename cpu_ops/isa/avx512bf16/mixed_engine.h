// The mixed-input engine whose words are pairs of bf16. It needs AVX-512 BF16 and VBMI.
#pragma once

#include "cpu_ops/isa/avx512bf16/engine.h"
#include "cpu_ops/isa/common/mixed_engines.h"

namespace genai_ops::cpu {
namespace {

// A vector of lanes of type T, where lane i is `of(i)`.
template <class T>
struct LaneTable {
  static constexpr int kCount = 64 / sizeof(T);

  constexpr explicit LaneTable(auto of) {
    for (int i = 0; i < kCount; ++i) lanes[i] = of(i);
  }
  GENAI_INLINE operator __m512i() const { return load<__m512i>(lanes); }

  alignas(64) T lanes[kCount] = {};
};

struct MixedBf16Engine {
  using Isa = Avx512;
  using F32 = Isa::F32;
  using U32 = Isa::U32;
  using Words = F32;
  static constexpr int kElementsPerWord = 2;
  static constexpr bool kInteger = false;
  template <Dtype>
  static constexpr float kUnit = 1;
  template <Dtype>
  static constexpr int kMostRuns = kMaxStepRuns;
  // One shift brings a 4-bit code to the bottom of each half of a word.
  static constexpr int kOrder[8] = {0, 4, 1, 5, 2, 6, 3, 7};

  template <Dtype kElement, class Take>
  GENAI_INLINE static void decode(const uint8_t* chunk, const Take& take) {
    if constexpr (is_fp8(kElement)) {
      // The unpacks work within 128 bits. This order makes them pair each row's adjacent codes.
      static constexpr LaneTable<uint8_t> kPairs(
          [](int i) { return (i % 16 / 8 * 2 + i % 2) * kPanelRows + i / 16 * 4 + i % 8 / 2; });
      F32 pair[2];
      Bf16Widener<kElement>::widen(_mm512_permutexvar_epi8(kPairs, load<__m512i>(chunk)), pair);
      take(0, 0, pair[0]), take(0, 1, pair[1]);
    } else {
      static constexpr LaneTable<uint16_t> kValues([](int i) {
        return __builtin_bit_cast(uint32_t, kNibbleValues<kElement>[i % 16]) >> 16;
      });
      GENAI_UNROLL
      for (int j = 0; j < 4; ++j) {
        take(0, j, F32(_mm512_permutexvar_epi16(__m512i(load<U32>(chunk) >> 4 * j), kValues)));
      }
    }
  }

  template <Dtype kElement, int kCount, class Take>
  GENAI_INLINE static void narrow(const F32 (&values)[kCount], const Take& take) {
    static constexpr LaneTable<uint16_t> kAlternate([](int i) { return i / 2 + i % 2 * 16; });
    GENAI_UNROLL
    for (int j = 0; j < kCount / 2; ++j) {
      const __m512bh halves = _mm512_cvtne2ps_pbh(values[kOrder[2 * j + 1]], values[kOrder[2 * j]]);
      take(j, F32(_mm512_permutexvar_epi16(kAlternate, __m512i(halves))));
    }
  }

  // Both halves of each word. The products need no rounding.
  GENAI_INLINE static F32 times_a_power_of_two(F32 pairs, F32 factors) {
    const F32 low = F32(U32(pairs) << 16) * factors, high = F32(U32(pairs) & 0xFFFF0000) * factors;
    return F32(U32(low) >> 16 | (U32(high) & 0xFFFF0000));
  }

  GENAI_INLINE static F32 multiply_add(F32 x, F32 w, F32 sum) {
    return Bf16Engine::multiply_add(x, w, sum);
  }

  template <Dtype kElement>
  static void arrange_x(const float* x, int64_t steps, int64_t runs, Word* words, StepOfX* out) {
    for (int64_t i = 0; i < steps * runs; ++i) {
      const float* const run = x + i * kRun;
      const F32 values =
          is_fp8(kElement) ? load<F32>(run) : OrderedRun<Isa, kOrder>(run).vectors[0];
      Isa::store_u16(reinterpret_cast<uint8_t*>(words + i * kRun / 2), U32(values) >> 16);
    }
    for (int64_t i = 0; kElement == Dtype::i4 && i < steps; ++i) {
      out[i].scale = sum_of<Isa>(x + i * runs * kRun, runs * kRun);
    }
  }
};

}  // namespace
}  // namespace genai_ops::cpu
