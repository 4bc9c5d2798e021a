// The AVX-512 F, BW, DQ and VL primitives, which the VNNI, BF16 and AMX paths build on too.
#pragma once

#include "cpu_ops/isa/common/convert.h"
#include "cpu_ops/isa/common/x86.h"

namespace genai_ops::cpu {
namespace {

struct Avx512 : VectorTypes<16> {
  static constexpr int kRegisters = 32;

  GENAI_INLINE static F32 fma(F32 a, F32 b, F32 sum) { return _mm512_fmadd_ps(a, b, sum); }
  GENAI_INLINE static U32 multiply_pairs(U32 a, U32 b) {
    return U32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
  }
  GENAI_INLINE static U16 load_i8(const uint8_t* from) {
    return U16(_mm512_cvtepi8_epi16(load<__m256i>(from)));
  }
  GENAI_INLINE static U32 load_u8(const uint8_t* from) {
    return U32(_mm512_cvtepu8_epi32(load<__m128i>(from)));
  }
  GENAI_INLINE static U32 load_u16(const uint8_t* from) {
    return U32(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  }
  GENAI_INLINE static F32 load_f16(const uint8_t* from) {
    return _mm512_cvtph_ps(load<__m256i>(from));
  }
  // The low four bits of each lane, as a float.
  GENAI_INLINE static F32 low_nibbles(U32 v) {
    const F32 values{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return _mm512_permutexvar_ps(__m512i(v), values);
  }
  static constexpr float kE2m1Unit = 1;
  template <Dtype kElement>
  GENAI_INLINE static F32 nibble_values(U32 codes, int index) {
    return _mm512_permutexvar_ps(__m512i(codes >> 4 * index), load<F32>(kNibbleValues<kElement>));
  }
  // By way of fp16, as fp8_as_f16 explains.
  GENAI_INLINE static F32 load_e4m3(const uint8_t* from) {
    const auto bits = Vector<uint16_t, 16>(_mm256_cvtepi8_epi16(load<__m128i>(from))) << 7;
    return F32(_mm512_cvtph_ps(__m256i(bits ^ ((bits + 0x80) & 0x4000)))) *
           kFloatUnit<Dtype::e4m3fn>;
  }
  GENAI_INLINE static U32 look_up_bytes(const uint8_t (&table)[16], U32 nibbles) {
    return U32(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(nibbles)));
  }
  GENAI_INLINE static U32 multiply_shorts(U32 a, U32 b) { return multiply_pairs(a, b); }
  // The sums of adjacent products, which must fit 16 bits.
  GENAI_INLINE static U16 multiply_bytes(U32 small, U32 signed_bytes) {
    return U16(_mm512_maddubs_epi16(__m512i(small), __m512i(signed_bytes)));
  }
  GENAI_INLINE static U32 add_halves(U32 v) { return multiply_pairs(v, splat<U32>(0x10001u)); }
  GENAI_INLINE static void store_u8(uint8_t* to, U32 v) {
    store(to, _mm512_cvtepi32_epi8(__m512i(v)));
  }
  GENAI_INLINE static void store_u16(uint8_t* to, U32 v) {
    store(to, _mm512_cvtepi32_epi16(__m512i(v)));
  }
  GENAI_INLINE static void store_f16(uint8_t* to, F32 v) {
    store(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  }
  GENAI_INLINE static void widen_f16(U16 halves, F32* pair) {
    // On Intel, vcvtph2ps takes one arithmetic slot from memory and two from a register, and those
    // slots limit a small M. The empty statement stops the compiler from skipping the store.
    asm("" : "+m"(halves));
    pair[0] = load_f16(reinterpret_cast<const uint8_t*>(&halves));
    pair[1] = load_f16(reinterpret_cast<const uint8_t*>(&halves) + sizeof(U16) / 2);
  }
};

}  // namespace
}  // namespace genai_ops::cpu
