// The engine whose words are pairs of bf16. It needs AVX-512 BF16 and VBMI.
#pragma once

#include "cpu_ops/isa/avx512/primitives.h"
#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

// The low and high bytes of the bf16 that equals each of the 128 unsigned codes.
struct Bf16Table {
  alignas(64) uint8_t low[128];
  alignas(64) uint8_t high[128];
};

constexpr uint32_t code_as_f32_bits(Dtype type, int code) {
  const Fp8Format format = fp8_format(type);
  const int one = 1 << format.mantissa_bits, exponent = code / one, mantissa = code % one;
  if (type == Dtype::e4m3fn && code == 0x7F) return kNanBits;
  if (type == Dtype::e5m2 && exponent == 31) return mantissa ? kNanBits : kInfinityBits;
  const int shift = (exponent ? exponent : 1) - format.exponent_bias - format.mantissa_bits;
  return __builtin_bit_cast(uint32_t, float(mantissa + (exponent ? one : 0)) * power_of_two(shift));
}

template <Dtype kType>
constexpr Bf16Table kBf16Table = [] {
  Bf16Table table{};
  for (int code = 0; code < 128; ++code) {
    table.low[code] = uint8_t(code_as_f32_bits(kType, code) >> 16);
    table.high[code] = uint8_t(code_as_f32_bits(kType, code) >> 24);
  }
  return table;
}();

// The BF16 instructions flush subnormals, so FP8 subnormals must be normalised by table, not
// shifted.
template <Dtype kType>
struct Bf16Widener {
  static constexpr float kUnit = 1.0f;
  static constexpr int kVectors = 2;

  GENAI_INLINE void operator()(const uint8_t* from, Avx512::F32* pair) const {
    // The unpacks work within 128-bit lanes, so this order makes their results consecutive.
    const __m512i order = _mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0);
    widen(_mm512_permutexvar_epi64(order, load<__m512i>(from)), pair);
  }

  GENAI_INLINE static void widen(__m512i codes, Avx512::F32* pair) {
    const __m512i sign = _mm512_set1_epi8(-128);
    __m512i low = look_up(kBf16Table<kType>.low, codes);
    __m512i high = look_up(kBf16Table<kType>.high, codes) | (codes & sign);
    if constexpr (fp8_format(kType).fnuz) {
      const auto is_nan = _mm512_cmpeq_epi8_mask(codes, sign);
      low = _mm512_mask_mov_epi8(low, is_nan, _mm512_set1_epi8(-1));
      high = _mm512_mask_mov_epi8(high, is_nan, _mm512_set1_epi8(-1));
    }
    pair[0] = Avx512::F32(_mm512_unpacklo_epi8(low, high));
    pair[1] = Avx512::F32(_mm512_unpackhi_epi8(low, high));
  }

 private:
  GENAI_INLINE static __m512i look_up(const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(load<__m512i>(table), codes, load<__m512i>(table + 64));
  }
};

template <>
struct Bf16Widener<Dtype::bf16> {
  static constexpr float kUnit = 1.0f;
  static constexpr int kVectors = 2;

  GENAI_INLINE void operator()(const uint8_t* from, Avx512::F32* pair) const {
    pair[0] = load<Avx512::F32>(from);
    pair[1] = load<Avx512::F32>(from + sizeof(Avx512::F32));
  }
};

struct Bf16Engine {
  using Isa = Avx512;
  using F32 = Isa::F32;
  using Words = F32;
  static constexpr int kElementsPerWord = 2;
  static constexpr bool kInteger = false;

  template <Dtype kType>
  using Widener = Bf16Widener<kType>;

  GENAI_INLINE static F32 multiply_add(F32 x, F32 w, F32 sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(w));
  }
};

}  // namespace
}  // namespace genai_ops::cpu
