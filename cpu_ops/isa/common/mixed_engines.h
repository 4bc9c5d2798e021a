// The engines of the mixed-input GEMM that every instruction set has. An engine decodes a chunk of
// W into words, and puts X in the same order. mixed/kernels.h has the terms.
#pragma once

#include "cpu_ops/isa/common/convert.h"
#include "cpu_ops/mixed/kernels.h"

namespace genai_ops::cpu {
namespace {

template <class Isa>
inline constexpr int kPanelVectors = kPanelRows / Isa::kLanes;

// Chunks in a run.
constexpr int chunks_of(Dtype element) {
  return kRun * kPanelRows * bit_width(element) / 8 / kChunkBytes;
}

template <class Isa, class V>
GENAI_INLINE typename Isa::F32 to_floats(V integers) {
  return __builtin_convertvector(typename Isa::I32(integers), typename Isa::F32);
}

// Reads a vector of scales from each of `from`, `index` values on.
template <class Isa, int kCount>
GENAI_INLINE void load_scales(Dtype dtype, const uint8_t* const (&from)[kCount], int64_t index,
                              typename Isa::F32 (&scales)[kCount]) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  const auto each = [&](int64_t size, auto read) __attribute__((always_inline)) {
    GENAI_UNROLL
    for (int i = 0; i < kCount; ++i) scales[i] = read(from[i] + index * size);
  };
  if (dtype == Dtype::bf16) return each(2, GENAI_CALLING(load_floats<Isa, Dtype::bf16>));
  if (dtype == Dtype::e8m0) return each(1, GENAI_CALLING(load_e8m0<Isa>));
  if (dtype == Dtype::e4m3fn) return each(1, GENAI_CALLING(Isa::load_e4m3));
  if (dtype == Dtype::f16) return each(2, GENAI_CALLING(load_floats<Isa, Dtype::f16>));
  if (dtype == Dtype::f32) return each(4, GENAI_CALLING(load_floats<Isa, Dtype::f32>));
  each(1, [](const uint8_t* bytes) -> F32 {
    return to_floats<Isa>(U32(Isa::load_u8(bytes)) ^ 0x80) - 128;
  });
}

// A run of x, with lane i of each 8 taken from lane kOrder[i].
template <class Isa, const int (&kOrder)[8]>
struct OrderedRun {
  using F32 = typename Isa::F32;
  static constexpr int kLanes = Isa::kLanes, kVectors = kPanelVectors<Isa>;

  template <int kFirst>
  struct Pick {
    static constexpr int lane(int i) { return (kFirst + i) / 8 * 8 + kOrder[(kFirst + i) % 8]; }
  };

  GENAI_INLINE explicit OrderedRun(const float* x) {
    GENAI_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kLanes >= 8) {
        vectors[v] = shuffle<Pick<0>>(load<F32>(x + v * kLanes), F32{});
      } else {
        const F32 low = load<F32>(x + v / 2 * 8), high = load<F32>(x + v / 2 * 8 + 4);
        vectors[v] = v % 2 ? shuffle<Pick<4>>(low, high) : shuffle<Pick<0>>(low, high);
      }
    }
  }

  F32 vectors[kVectors];
};

template <class Isa>
GENAI_INLINE float sum_of(const float* x, int64_t count) {
  using F32 = typename Isa::F32;
  F32 sums{};
  for (int64_t i = 0; i < count; i += Isa::kLanes) sums += load<F32>(x + i);
  return reduce(sums, [](F32 a, F32 b) { return a + b; });
}

// Words of one fp32.
template <class Primitives>
struct MixedFloatEngine {
  using Isa = Primitives;
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using Words = F32;
  static constexpr int kElementsPerWord = 1;
  static constexpr bool kInteger = false;
  // Decoded values are the true ones divided by this.
  template <Dtype kElement>
  static constexpr float kUnit = kElement == Dtype::e2m1 ? Isa::kE2m1Unit : kFloatUnit<kElement>;
  template <Dtype>
  static constexpr int kMostRuns = kMaxStepRuns;

  // Calls take(which vector of the panel, which word of the chunk, the words).
  template <Dtype kElement, class Take>
  GENAI_INLINE static void decode(const uint8_t* chunk, const Take& take) {
    constexpr int kVectors = kPanelVectors<Isa>;
    if constexpr (is_fp8(kElement)) {
      const auto each_pair = [&](auto load_pair) __attribute__((always_inline)) {
        GENAI_UNROLL
        for (int i = 0; i < 4 * kVectors; i += 2) {
          F32 pair[2];
          load_pair(chunk + i * Isa::kLanes, pair);
          take(i % kVectors, i / kVectors, pair[0]);
          take((i + 1) % kVectors, (i + 1) / kVectors, pair[1]);
        }
      };
      if constexpr (requires { Isa::are_normal_e4m3; }) {
        if (Isa::are_normal_e4m3(chunk)) [[likely]]
          return each_pair(GENAI_CALLING(Isa::load_normal_e4m3));
      }
      each_pair(GENAI_CALLING(load_float_pair<Isa, kElement>));
    } else {
      GENAI_UNROLL
      for (int j = 0; j < 8; ++j) {
        GENAI_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          take(v, j, Isa::template nibble_values<kElement>(load<U32>(chunk + v * sizeof(U32)), j));
        }
      }
    }
  }

  // The words of a chunk's values, of which `values` has one vector for each element.
  template <Dtype kElement, int kCount, class Take>
  GENAI_INLINE static void narrow(const F32 (&values)[kCount], const Take& take) {
    GENAI_UNROLL
    for (int j = 0; j < kCount; ++j) take(j, values[j]);
  }

  GENAI_INLINE static F32 multiply_add(F32 x, F32 w, F32 sum) {
    return in_a_register(Isa::fma(x, w, sum));
  }

  template <Dtype>
  static void arrange_x(const float* x, int64_t steps, int64_t runs, Word* words, StepOfX* out) {
    std::memcpy(words, x, steps * runs * kRun * sizeof(float));
    for (int64_t i = 0; i < steps; ++i)
      out[i].scale = sum_of<Isa>(x + i * runs * kRun, runs * kRun);
  }
};

// Words of four bytes: unsigned codes of W, and signed ones of X. With kShortSums, a step is summed
// in each half of a lane. That may wrap around on the way, as long as its true sum fits.
template <class Primitives, bool kShortSums = true>
struct MixedByteEngine {
  using Isa = Primitives;
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using U16 = typename Isa::U16;
  using Words = U32;
  static constexpr int kElementsPerWord = 4;
  static constexpr bool kInteger = true;
  static constexpr bool kStagesSignedCodes = false;  // With their zero points taken out.
  // A byte is the code's value, divided by the unit, plus the offset.
  template <Dtype kElement>
  static constexpr int kOffset = kElement == Dtype::i4 ? 8 : 12;
  template <Dtype kElement>
  static constexpr float kUnit = kElement == Dtype::i4 ? 1 : 0.5;
  // A half takes 32 products of up to 8 * 127, or 16 of up to 12 * 127.
  template <Dtype kElement>
  static constexpr int kMostRuns = !kShortSums             ? kMaxStepRuns
                                   : kElement == Dtype::i4 ? 4
                                                           : 2;
  static constexpr int kOrder[8] = {0, 2, 4, 6, 1, 3, 5, 7};

  template <Dtype kElement, class Take>
  GENAI_INLINE static void decode(const uint8_t* chunk, const Take& take) {
    alignas(16) static constexpr uint8_t kFp4[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                     12, 11, 10, 9,  8,  6,  4,  0};
    constexpr uint32_t kFlipped = kElement == Dtype::i4 ? 0x88888888 : 0;
    GENAI_UNROLL
    for (int v = 0; v < kPanelVectors<Isa>; ++v) {
      const U32 both = in_a_register(load<U32>(chunk + v * sizeof(U32)) ^ kFlipped);
      GENAI_UNROLL
      for (int j = 0; j < 2; ++j) {
        const U32 codes = both >> 4 * j & 0x0F0F0F0F;
        take(v, j, kElement == Dtype::i4 ? codes : Isa::look_up_bytes(kFp4, codes));
      }
    }
  }

  GENAI_INLINE static U32 multiply_add(U32 x, U32 w, U32 sum) {
    return in_a_register(U32(U16(sum) + Isa::multiply_bytes(w, x)));
  }

  // What `multiply_add` has left, as an int32.
  GENAI_INLINE static U32 finish(U32 sum) {
    if constexpr (kShortSums) return Isa::add_halves(sum);
    return sum;
  }

  template <Dtype kElement>
  static void arrange_x(const float* x, int64_t blocks, int64_t runs, Word* words, StepOfX* out) {
    using I32 = typename Isa::I32;
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    const int64_t step_runs = min(runs, int64_t{kMostRuns<kElement>});
    U32 halves;  // Where in a sum the products of each lane of x go.
    for (int i = 0; i < Isa::kLanes; ++i) halves[i] = i % 4 / 2 * 16;
    uint8_t* bytes = reinterpret_cast<uint8_t*>(words);
    for (int64_t block = 0; block < blocks; ++block) {
      I32 largest{};
      for (int64_t i = 0; i < runs * kRun; i += Isa::kLanes) {
        largest = max(largest, load<I32>(x + i) & INT32_MAX);
      }
      const float amax = as_float(reduce(largest, [](I32 a, I32 b) { return max(a, b); }));
      const float factor =
          127 / (amax < kMultiplyingRule.amax_floor ? kMultiplyingRule.amax_floor : amax);
      for (int64_t done = 0; done < runs; done += step_runs) {
        U32 sums{};
        for (int64_t run = 0; run < step_runs; ++run, x += kRun) {
          for (const F32 values : OrderedRun<Isa, kOrder>(x).vectors) {
            const U32 codes = U32(values * factor + kRounder);
            Isa::store_u8(bytes, codes);
            sums += codes, bytes += Isa::kLanes;
          }
        }
        const uint32_t both =
            reduce((sums & 0xFFFF) << halves, [](U32 a, U32 b) { return U32(U16(a) + U16(b)); });
        const int32_t low = -int16_t(both), high = -int16_t(both >> 16);
        constexpr int kBy = kOffset<kElement>;
        *out++ = {kUnit<kElement> / factor,
                  kShortSums ? uint16_t(kBy * low) | kBy * high << 16 : kBy * (low + high),
                  uint16_t(low + high)};
      }
    }
  }
};

}  // namespace
}  // namespace genai_ops::cpu
