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
