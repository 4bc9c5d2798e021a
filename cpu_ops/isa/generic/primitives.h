// The primitives of any CPU: 128-bit vectors, which become NEON on Arm and SSE2 on x86.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

struct Generic : VectorTypes<4> {
  using U8x4 = Vector<uint8_t, 4>;
  using U16x4 = Vector<uint16_t, 4>;

  GENAI_INLINE static U32 load_u8(const uint8_t* from) {
    return __builtin_convertvector(__builtin_convertvector(load<U8x4>(from), U16x4), U32);
  }
  GENAI_INLINE static void store_u8(uint8_t* to, U32 v) {
    store(to, __builtin_convertvector(__builtin_convertvector(v, U16x4), U8x4));
  }
  GENAI_INLINE static void store_u16(uint8_t* to, U32 v) {
    store(to, __builtin_convertvector(v, U16x4));
  }
  static constexpr float kE2m1Unit = 1;
  template <Dtype kElement>
  GENAI_INLINE static F32 nibble_values(U32 codes, int index) {
    if constexpr (kElement == Dtype::i4) return signed_nibbles<Generic>(codes, index);
    const U32 low = codes >> 4 * index;
    return F32(U32(decode_magnitude<Generic, 1, 1>(low & 7)) | (low << 28 & kSignBit));
  }
  GENAI_INLINE static F32 load_e4m3(const uint8_t* from) {
    const U32 code = load_u8(from), magnitude = code & 0x7F;
    const U32 bits = U32(decode_magnitude<Generic, 3, 7>(magnitude)) | (code ^ magnitude) << 24;
    return F32(magnitude == 0x7F ? splat<U32>(kNanBits) : bits);
  }
  // Of the low halves.
  GENAI_INLINE static U32 multiply_shorts(U32 a, U32 b) {
    return U32((I32(a << 16) >> 16) * (I32(b << 16) >> 16));
  }
  // The sums of adjacent products, which must fit 16 bits.
  GENAI_INLINE static U16 multiply_bytes(U32 small, U32 signed_bytes) {
    using I16 = Vector<int16_t, 8>;
    return (U16(small) & 0xFF) * U16(I16(U16(signed_bytes) << 8) >> 8) +
           (U16(small) >> 8) * U16(I16(signed_bytes) >> 8);
  }
  GENAI_INLINE static U32 add_halves(U32 v) { return U32((I32(v << 16) >> 16) + (I32(v) >> 16)); }
  GENAI_INLINE static U32 look_up_bytes(const uint8_t (&table)[16], U32 nibbles) {
#ifdef __aarch64__
    return U32(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(nibbles)));
#else
    auto bytes = Vector<uint8_t, 16>(nibbles);
    for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
    return U32(bytes);
#endif
  }

#ifdef __aarch64__
  static constexpr int kRegisters = 32;

  GENAI_INLINE static F32 fma(F32 a, F32 b, F32 sum) { return vfmaq_f32(sum, a, b); }
  GENAI_INLINE static U32 multiply_pairs(U32 a, U32 b) {
    const int16x8_t x = vreinterpretq_s16_u32(a), y = vreinterpretq_s16_u32(b);
    return U32(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
  }
  GENAI_INLINE static U16 load_i8(const uint8_t* from) {
    return U16(vmovl_s8(load<int8x8_t>(from)));
  }
  GENAI_INLINE static U32 load_u16(const uint8_t* from) {
    return vmovl_u16(load<uint16x4_t>(from));
  }
  GENAI_INLINE static F32 load_f16(const uint8_t* from) {
    return vcvt_f32_f16(load<float16x4_t>(from));
  }
  GENAI_INLINE static void store_f16(uint8_t* to, F32 v) { store(to, vcvt_f16_f32(v)); }
  GENAI_INLINE static void widen_f16(U16 halves, F32* pair) {
    pair[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u16(halves)));
    pair[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(halves));
  }
#else
  static constexpr int kRegisters = 16;
  static constexpr bool kFused = false;

  GENAI_INLINE static F32 fma(F32 a, F32 b, F32 sum) { return a * b + sum; }
  // The halves hold int8 values, so their products fit 16 bits.
  GENAI_INLINE static U32 multiply_pairs(U32 a, U32 b) {
    const U32 products = U32(U16(a) * U16(b));
    return U32((I32(products << 16) >> 16) + (I32(products) >> 16));
  }
  GENAI_INLINE static U16 load_i8(const uint8_t* from) {
    return U16(__builtin_convertvector(load<Vector<int8_t, 8> >(from), Vector<int16_t, 8>));
  }
  GENAI_INLINE static U32 load_u16(const uint8_t* from) {
    return __builtin_convertvector(load<U16x4>(from), U32);
  }
  GENAI_INLINE static F32 load_f16(const uint8_t* from) {
    const U32 bits = load_u16(from), code = bits & 0x7FFF;
    const U32 special = U32(I32(code) >= 0x7C00) & kInfinityBits;
    return F32(U32(decode_magnitude<Generic, 10, 15>(code)) | special | ((bits ^ code) << 16));
  }
  GENAI_INLINE static void store_f16(uint8_t* to, F32 v) {
    // 65536 encodes as infinity.
    const F32 magnitude = min(F32(U32(v) & ~kSignBit), splat<F32>(65536.0f));
    const U32 code = encode_magnitude<Generic, 10, 15>(magnitude) | ((U32(v) >> 16) & 0x8000);
    store_u16(to, v == v ? code : splat<U32>(0x7E00u));
  }
  GENAI_INLINE static void widen_f16(U16 halves, F32* pair) {
    uint8_t bytes[sizeof(U16)];
    store(bytes, halves);
    pair[0] = load_f16(bytes);
    pair[1] = load_f16(bytes + sizeof(U16x4));
  }
#endif
};

}  // namespace
}  // namespace genai_ops::cpu
