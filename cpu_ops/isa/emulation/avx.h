// Portable AVX2 and AVX-512 intrinsics, for tests: SIMDe's, and ours where it falls short.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include "cpu_ops/isa/common/vectors.h"

namespace genai_ops::cpu {
namespace {

template <class To, class ToLane, class FromLane, class From>
To convert_16_lanes(From from) {
  return To(__builtin_convertvector(Vector<FromLane, 16>(from), Vector<ToLane, 16>));
}

inline __m512i _mm512_cvtepu8_epi32(__m128i v) {
  return convert_16_lanes<__m512i, uint32_t, uint8_t>(v);
}

inline __m128i _mm512_cvtepi32_epi8(__m512i v) {
  return convert_16_lanes<__m128i, uint8_t, uint32_t>(v);
}

inline __m256i _mm512_cvtepi32_epi16(__m512i v) {
  return convert_16_lanes<__m256i, uint16_t, uint32_t>(v);
}

inline __m256i _mm512_cvtps_ph(__m512 v, int rounding) {
  __m256 halves[2];
  store(halves, v);
  return _mm256_set_m128i(_mm256_cvtps_ph(halves[1], rounding),
                          _mm256_cvtps_ph(halves[0], rounding));
}

// It rounds to nearest even, flushes subnormals, and makes a NaN quiet.
inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  using U32 = Vector<uint32_t, 16>;
  const auto narrowed = [](__m512 values) {
    const U32 bits = U32(values), magnitude = bits & 0x7FFFFFFF;
    U32 rounded = bits + 0x7FFF + (bits >> 16 & 1);
    rounded = magnitude < 0x00800000 ? bits & 0x80000000 : rounded;
    rounded = magnitude > 0x7F800000 ? bits | 0x00400000 : rounded;
    return _mm512_cvtepi32_epi16(__m512i(rounded >> 16));
  };
  const __m256i halves[2] = {narrowed(low), narrowed(high)};
  return load<__m512bh>(halves);
}

// SIMDe's versions of these round twice, and the quantizers rely on their rounding once.
template <class V>
V fused_multiply_add(V a, V b, V sum) {
  for (int i = 0; i < kLanesOf<V>; ++i) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
}

// The hardware reads subnormal operands as zero, and SIMDe does not.
inline __m512 flushing_dot_product(__m512 sum, __m512bh a, __m512bh b) {
  const auto flushed = [](__m512bh pairs) {
    const auto bits = Vector<uint16_t, 32>(pairs);
    return __m512bh((bits & 0x7F80) == 0 ? bits & 0x8000 : bits);
  };
  return simde_mm512_dpbf16_ps(sum, flushed(a), flushed(b));
}

// The hardware's sums wrap around, where SIMDe's would overflow a signed integer.
inline __m512i wrapping_dot_product(__m512i sum, __m512i a, __m512i b) {
  const __m512i products = simde_mm512_dpbusd_epi32(__m512i{}, a, b);
  return __m512i(Vector<uint32_t, 16>(sum) + Vector<uint32_t, 16>(products));
}

#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 wrapping_dot_product
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps flushing_dot_product
#undef _mm_fmadd_ps
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm_fmadd_ps fused_multiply_add
#define _mm256_fmadd_ps fused_multiply_add
#define _mm512_fmadd_ps fused_multiply_add

}  // namespace
}  // namespace genai_ops::cpu
