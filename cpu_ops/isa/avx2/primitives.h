// The AVX2, FMA and F16C primitives.
#pragma once

#include "cpu_ops/isa/common/convert.h"
#include "cpu_ops/isa/common/x86.h"

namespace genai_ops::cpu {
namespace {

struct Avx2 : VectorTypes<8> {
  static constexpr int kRegisters = 16;
  static constexpr float kE2m1Unit = 0.5;  // What nibble_values leaves out.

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
  template <Dtype kElement>
  GENAI_INLINE static F32 nibble_values(U32 codes, int index) {
    if constexpr (kElement == Dtype::i4) return signed_nibbles<Avx2>(codes, index);
    // Twice its value is an integer. A lookup of bytes serves four calls, and vpermps only one.
    alignas(16) static constexpr uint8_t kTwice[16] = {0, 1,   2,   3,   4,   6,   8,   12,
                                                       0, 255, 254, 253, 252, 250, 248, 244};
    const U32 bytes = look_up_bytes(kTwice, codes >> index % 2 * 4 & 0x0F0F0F0F);
    return __builtin_convertvector(I32(bytes << (24 - index / 2 * 8)) >> 24, F32);
  }
  // By way of fp16, as fp8_as_f16 explains.
  GENAI_INLINE static F32 load_e4m3(const uint8_t* from) {
    const auto bits = Vector<uint16_t, 8>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))))
                      << 7;
    return F32(_mm256_cvtph_ps(__m128i(bits ^ ((bits + 0x80) & 0x4000)))) *
           kFloatUnit<Dtype::e4m3fn>;
  }
  // Whether none of 64 codes of e4m3fn is zero, subnormal or NaN.
  GENAI_INLINE static bool are_normal_e4m3(const uint8_t* from) {
    using U8 = Vector<uint8_t, 32>;
    const U8 one = U8(constant<0x01010101>()), magnitude = U8(constant<0x7F7F7F7F>());
    const U8 least =
        min((load<U8>(from) + one) & magnitude, (load<U8>(from + 32) + one) & magnitude);
    return !_mm256_movemask_epi8(__m256i(least - U8(constant<0x09090909>())));
  }
  // As load_float_pair, for such codes. They need only moving to where a bf16 has its fields.
  GENAI_INLINE static void load_normal_e4m3(const uint8_t* from, F32* pair) {
    const U32 places = U32{0, 1, 2, 3, 4, 5, 6, 7} * 0x01000100 + 0x08800080;
    const __m256i high_bytes =
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(from)), __m256i(places));
    const U32 both =
        (U32(_mm256_srai_epi16(high_bytes, 4)) | constant<0x38003800>()) & constant<0xBFF0BFF0>();
    pair[0] = F32(both << 16), pair[1] = F32(both & constant<0xFFFF0000>());
  }
  GENAI_INLINE static U32 look_up_bytes(const uint8_t (&table)[16], U32 nibbles) {
    return U32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), __m256i(nibbles)));
  }
  GENAI_INLINE static U32 multiply_shorts(U32 a, U32 b) { return multiply_pairs(a, b); }
  // The sums of adjacent products, which must fit 16 bits.
  GENAI_INLINE static U16 multiply_bytes(U32 small, U32 signed_bytes) {
    return U16(_mm256_maddubs_epi16(__m256i(small), __m256i(signed_bytes)));
  }
  GENAI_INLINE static U32 add_halves(U32 v) { return multiply_pairs(v, splat<U32>(0x10001u)); }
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
  // One that GCC reads from memory. Short of registers, it would broadcast it before each use.
  template <uint32_t kBits>
  GENAI_INLINE static U32 constant() {
    alignas(32) static constexpr uint32_t kLanes[] = {kBits, kBits, kBits, kBits,
                                                      kBits, kBits, kBits, kBits};
    const uint32_t* lanes = kLanes;
    asm("" : "+r"(lanes));
    return load<U32>(lanes);
  }
  GENAI_INLINE static __m128i load_128(const uint8_t* from) { return load<__m128i>(from); }
  GENAI_INLINE static __m128i narrow(U32 v) {
    return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                            _mm256_extracti128_si256(__m256i(v), 1));
  }
};

}  // namespace
}  // namespace genai_ops::cpu
