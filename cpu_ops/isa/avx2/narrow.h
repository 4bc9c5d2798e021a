// The primitives of embedding lookups on four lanes, for any x86 CPU with AVX2.
#pragma once

#include "cpu_ops/isa/common/vectors.h"
#include "cpu_ops/isa/common/x86.h"

namespace genai_ops::cpu {
namespace {

struct FourLanes : VectorTypes<4> {
  static constexpr int kRegisters = 16;

  GENAI_INLINE static F32 fma(F32 a, F32 b, F32 sum) { return _mm_fmadd_ps(a, b, sum); }
  GENAI_INLINE static U32 load_u8(const uint8_t* from) {
    return U32(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(load<int32_t>(from))));
  }
  GENAI_INLINE static U32 load_u16(const uint8_t* from) {
    return U32(_mm_cvtepu16_epi32(load_64(from)));
  }
  GENAI_INLINE static F32 load_f16(const uint8_t* from) { return _mm_cvtph_ps(load_64(from)); }
  GENAI_INLINE static void store_u16(uint8_t* to, U32 v) {
    store_64(to, _mm_packus_epi32(__m128i(v & 0xFFFF), __m128i{}));
  }
  GENAI_INLINE static void store_f16(uint8_t* to, F32 v) {
    store_64(to, _mm_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }

 private:
  GENAI_INLINE static __m128i load_64(const uint8_t* from) {
    return _mm_cvtsi64_si128(load<int64_t>(from));
  }
  GENAI_INLINE static void store_64(uint8_t* to, __m128i v) {
    store<int64_t>(to, _mm_cvtsi128_si64(v));
  }
};

}  // namespace
}  // namespace genai_ops::cpu
