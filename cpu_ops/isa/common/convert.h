// Conversions between fp32 vectors and the narrower types. `Isa` is an instruction set's
// primitives.
#pragma once

#include "core/dtype.h"
#include "cpu_ops/isa/common/vectors.h"

namespace genai_ops::cpu {
namespace {

constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kInfinityBits = 0x7F800000u;
constexpr uint32_t kNanBits = 0x7FC00000u;

template <class Visit>
constexpr void for_each_fp8(Visit visit) {
  visit.template operator()<Dtype::e4m3fn>();
  visit.template operator()<Dtype::e4m3fnuz>();
  visit.template operator()<Dtype::e5m2>();
  visit.template operator()<Dtype::e5m2fnuz>();
}

template <class Visit>
constexpr void for_each_float(Visit visit) {
  visit.template operator()<Dtype::bf16>();
  visit.template operator()<Dtype::f16>();
  visit.template operator()<Dtype::f32>();
}

constexpr uint32_t power_of_two_bits(int exponent) { return uint32_t(127 + exponent) << 23; }
constexpr float power_of_two(int exponent) {
  return __builtin_bit_cast(float, power_of_two_bits(exponent));
}

// The value of an unsigned small float, taking every exponent as finite. No fp32 subnormal arises
// on the way: those cost Intel CPUs a microcode assist, and torch.set_flush_denormal erases them.
template <class Isa, int kMantissaBits, int kBias>
GENAI_INLINE typename Isa::F32 decode_magnitude(typename Isa::U32 code) {
  using F32 = typename Isa::F32;
  const F32 as_normal = F32((code << (23 - kMantissaBits)) + power_of_two_bits(-kBias));
  const F32 as_subnormal = as_normal + as_normal - power_of_two(1 - kBias);
  return min(as_normal, as_subnormal);
}

// FP8 bits moved into an fp16 keep their meaning, subnormals too, apart from the exponent's bias.
// e5m2fnuz is the exception: its top exponent is finite.
template <Dtype kType>
constexpr float kFloatUnit =
    is_fp8(kType) && kType != Dtype::e5m2fnuz ? power_of_two(15 - fp8_format(kType).exponent_bias)
                                              : 1.0f;

template <class Isa, Dtype kType>
GENAI_INLINE typename Isa::U16 fp8_as_f16(const uint8_t* from) {
  using U16 = typename Isa::U16;
  const U16 codes = Isa::load_i8(from);
  if constexpr (kType == Dtype::e5m2) return codes << 8;
  // Sign extension leaves a second copy of the sign in bit 14, the top bit of the exponent.
  const U16 bits = codes << 7;
  if constexpr (kType == Dtype::e4m3fnuz) return (bits & 0xBFFF) | U16(bits == 0xC000);
  // Only the NaN code carries into bit 14, so this clears that bit for numbers and sets it for NaN.
  return bits ^ ((bits + 0x80) & 0x4000);
}

// One vector of bf16, fp16, fp32 or e5m2fnuz.
template <class Isa, Dtype kType>
GENAI_INLINE typename Isa::F32 load_floats(const uint8_t* from) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  if constexpr (kType == Dtype::f32) {
    return load<F32>(from);
  } else if constexpr (kType == Dtype::f16) {
    return Isa::load_f16(from);
  } else if constexpr (kType == Dtype::bf16) {
    return F32(Isa::load_u16(from) << 16);
  } else {
    static_assert(kType == Dtype::e5m2fnuz);
    const U32 code = Isa::load_u8(from);
    const U32 bits = U32(decode_magnitude<Isa, 2, 16>(code & 0x7F)) | ((code << 24) & kSignBit);
    return F32(code == 0x80 ? splat<U32>(kNanBits) : bits);
  }
}

// Two vectors of any type, divided by kFloatUnit.
template <class Isa, Dtype kType>
GENAI_INLINE void load_float_pair(const uint8_t* from, typename Isa::F32* pair) {
  if constexpr (is_fp8(kType) && kType != Dtype::e5m2fnuz) {
    Isa::widen_f16(fp8_as_f16<Isa, kType>(from), pair);
  } else {
    pair[0] = load_floats<Isa, kType>(from);
    pair[1] = load_floats<Isa, kType>(from + Isa::kLanes * size_of(kType));
  }
}

// Rounds to nearest even.
template <class Isa, Dtype kType>
GENAI_INLINE void store_floats(uint8_t* to, typename Isa::F32 values) {
  using U32 = typename Isa::U32;
  if constexpr (kType == Dtype::f32) {
    store(to, values);
  } else if constexpr (kType == Dtype::f16) {
    Isa::store_f16(to, values);
  } else {
    static_assert(kType == Dtype::bf16);
    const U32 bits = U32(values);
    const U32 rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    Isa::store_u16(to, (values == values ? rounded : splat<U32>(kNanBits)) >> 16);
  }
}

template <Dtype kElement>
alignas(64) constexpr float kNibbleValues[16] = {0,  1,  2,  3,  4,  5,  6,  7,
                                                 -8, -7, -6, -5, -4, -3, -2, -1};
template <>
alignas(64) constexpr float kNibbleValues<Dtype::e2m1>[16] = {0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                                              -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// Nibble `index` of each lane, as a signed integer.
template <class Isa>
GENAI_INLINE typename Isa::F32 signed_nibbles(typename Isa::U32 codes, int index) {
  return __builtin_convertvector(typename Isa::I32(codes << (28 - 4 * index)) >> 28,
                                 typename Isa::F32);
}

// Code 0 is a subnormal, and the same bit makes code 255 a NaN.
template <class Isa>
GENAI_INLINE typename Isa::F32 load_e8m0(const uint8_t* from) {
  const typename Isa::U32 codes = Isa::load_u8(from), bits = codes << 23;
  return typename Isa::F32(((codes + 1) & 0xFE) == 0 ? bits | 1 << 22 : bits);
}

// The power of two at or below a magnitude, but at least the format's smallest normal number.
template <class Isa, int kBias>
GENAI_INLINE typename Isa::U32 binade(typename Isa::F32 magnitude) {
  using I32 = typename Isa::I32;
  const I32 smallest = splat<I32>(int32_t(power_of_two_bits(1 - kBias)));
  return typename Isa::U32(max(I32(magnitude) & int32_t(kInfinityBits), smallest));
}

// The unsigned small float nearest to a magnitude, ties to even, in the low 16 bits of each lane.
template <class Isa, int kMantissaBits, int kBias>
GENAI_INLINE typename Isa::U32 encode_magnitude(typename Isa::F32 magnitude) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  constexpr int kDropped = 23 - kMantissaBits;
  // Adding a float whose last place is the format's spacing makes the hardware round, and leaves
  // the count of spacings in the low bits. The same bits carry the change of exponent bias.
  constexpr uint32_t kRebias = -(power_of_two_bits(1 - kBias) >> kDropped) & 0xFFFF;
  const U32 exponent = binade<Isa, kBias>(magnitude);
  constexpr float kRounder = __builtin_bit_cast(float, power_of_two_bits(kDropped) + kRebias);
  return U32(Isa::fma(F32(exponent), splat<F32>(kRounder), magnitude)) + (exponent >> kDropped);
}

}  // namespace
}  // namespace genai_ops::cpu
