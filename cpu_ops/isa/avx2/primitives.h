// The AVX2, FMA and F16C primitives.
#pragma once

#include "cpu_ops/isa/common/vectors.h"
#include "cpu_ops/isa/common/x86.h"

namespace genai_ops::cpu {
namespace {

struct Avx2 : VectorTypes<8> {
  static constexpr int kRegisters = 16;

  GENAI_INLINE static F32 fma(F32 a, F32 b, F32 sum) { return _mm256_fmadd_ps(a, b, sum); }
  GENAI_INLINE static U32 multiply_pairs(U32 a, U32 b) {
    return U32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  }
  GENAI_INLINE static U16 load_i8(const uint8_t* from) {
    return U16(_mm256_cvtepi8_epi16(load_128(from)));
  }
  GENAI_INLINE static U32 load_u8(const uint8_t* from) {
    return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
  }
  GENAI_INLINE static U32 load_u16(const uint8_t* from) {
    return U32(_mm256_cvtepu16_epi32(load_128(from)));
  }
  GENAI_INLINE static F32 load_f16(const uint8_t* from) { return _mm256_cvtph_ps(load_128(from)); }
  GENAI_INLINE static void store_u8(uint8_t* to, U32 v) {
    const __m128i halves = narrow(v & 0xFF);
    store<int64_t>(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
  }
  GENAI_INLINE static void store_u16(uint8_t* to, U32 v) { store(to, narrow(v & 0xFFFF)); }
  GENAI_INLINE static void store_f16(uint8_t* to, F32 v) {
    store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
  GENAI_INLINE static void widen_f16(U16 halves, F32* pair) {
    pair[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
    pair[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
  }

 private:
  GENAI_INLINE static __m128i load_128(const uint8_t* from) { return load<__m128i>(from); }
  GENAI_INLINE static __m128i narrow(U32 v) {
    return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                            _mm256_extracti128_si256(__m256i(v), 1));
  }
};

}  // namespace
}  // namespace genai_ops::cpu
