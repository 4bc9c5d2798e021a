// The quantization micro-kernels, for one row each. kernels.h has their contracts.
#pragma once

#include <type_traits>

#include "core/random.h"
#include "cpu_ops/isa/common/convert.h"
#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {
namespace {

// Without their signs, floats order as their bits do, with NaN on top.
template <class Isa, Dtype kType>
float amax(const uint8_t* x, int64_t count) {
  using Int = std::conditional_t<kType == Dtype::f32, int32_t, int16_t>;
  using Ints = Vector<Int, sizeof(typename Isa::F32) / sizeof(Int)>;
  using I32 = typename Isa::I32;
  constexpr Int kMagnitude = kType == Dtype::f32 ? Int(0x7FFFFFFF) : Int(0x7FFF);
  constexpr int64_t kBytes = sizeof(Ints);
  const int64_t size = count * size_of(kType);
  Ints top = {};
  int64_t at = 0;
#pragma GCC unroll 4
  for (; at + kBytes <= size; at += kBytes) top = max(top, load<Ints>(x + at) & kMagnitude);
  if (at < size) top = max(top, load<Ints>(Padded<kBytes>(x + at, size - at).bytes) & kMagnitude);

  uint8_t lanes[kBytes];
  store(lanes, top);
  I32 bits = I32(load_floats<Isa, kType>(lanes));
  if constexpr (kType != Dtype::f32) {
    bits = max(bits, I32(load_floats<Isa, kType>(lanes + kBytes / 2)));
  }
  return __builtin_bit_cast(float, reduce(bits, [](I32 a, I32 b) { return max(a, b); }));
}

// Moves a magnitude to one of its two neighbours in the format, the nearer one more often.
template <class Isa, Dtype kFp8>
GENAI_INLINE typename Isa::F32 round_randomly(typename Isa::F32 magnitude, uint32_t key,
                                              int64_t first_column) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using I32 = typename Isa::I32;
  constexpr Fp8Format kFormat = fp8_format(kFp8);
  U32 column = {};
  GENAI_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i) column[i] = i;
  const I32 noise = I32(rounding_noise(key, column + uint32_t(first_column)));
  const F32 spacing =
      F32(binade<Isa, kFormat.exponent_bias>(magnitude)) * power_of_two(-kFormat.mantissa_bits);
  const I32 fixed_point = __builtin_convertvector(magnitude / spacing * 65536.0f, I32);
  return __builtin_convertvector((fixed_point + noise) >> 16, F32) * spacing;
}

// magnitude / divisor, correctly rounded, for operands far from overflow and underflow. Multiplying
// by the reciprocal alone would move some elements to the neighbouring code; one step of
// correction, with the exact remainder that an FMA gives, matches the divider at thrice its speed.
template <class Isa, class F32>
GENAI_INLINE F32 divide(F32 magnitude, F32 divisor, F32 reciprocal) {
  if constexpr (!Isa::kFused) return magnitude / divisor;
  const F32 estimate = magnitude * reciprocal;
  return Isa::fma(Isa::fma(estimate, -divisor, magnitude), reciprocal, estimate);
}

// The code of a magnitude within the format's range, with the sign of `value`.
template <class Isa, Dtype kFp8>
GENAI_INLINE typename Isa::U32 encode_signed(typename Isa::F32 magnitude, typename Isa::F32 value) {
  using U32 = typename Isa::U32;
  constexpr Fp8Format kFormat = fp8_format(kFp8);
  const U32 code = encode_magnitude<Isa, kFormat.mantissa_bits, kFormat.exponent_bias>(magnitude);
  const U32 with_sign = code | ((U32(value) >> 24) & 0x80);
  if constexpr (kFormat.fnuz) return (code & 0x7F) == 0 ? U32{} : with_sign;
  return with_sign;
}

template <class Isa, Dtype kType, Dtype kFp8, bool kStochastic>
void encode(const EncodeArgs& arguments) {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using I32 = typename Isa::I32;
  static constexpr Fp8Format kFormat = fp8_format(kFp8);
  const EncodeArgs args = arguments;  // A copy, which the stores cannot alias.
  const auto encode_all = [&](auto codes_of) {
    map_runs<Isa::kLanes, size_of(kType), 1>(
        args.x, args.q, args.count, [&](const uint8_t* from, uint8_t* to, int64_t at) {
          prefetch_l2(args.next_x + at * size_of(kType));
          Isa::store_u8(to, codes_of(load_floats<Isa, kType>(from), at));
        });
  };
  // The usual row has no NaN and nothing to saturate: up to 1% over still rounds to the largest.
  if (!kStochastic && args.scale > 0x1p-60f && args.scale < 0x1p60f &&
      args.amax <= args.scale * kFormat.largest * 1.01f) {
    const F32 scale = splat<F32>(args.scale), reciprocal = splat<F32>(1 / args.scale);
    return encode_all([&](F32 x, int64_t) {
      return encode_signed<Isa, kFp8>(divide<Isa>(F32(U32(x) & ~kSignBit), scale, reciprocal), x);
    });
  }
  encode_all([&](F32 x, int64_t at) {
    const F32 value = x / args.scale;
    F32 magnitude = F32(min(I32(U32(value) & ~kSignBit), I32(splat<F32>(kFormat.largest))));
    if constexpr (kStochastic) magnitude = round_randomly<Isa, kFp8>(magnitude, args.key, at);
    const U32 nan = splat<U32>(kFormat.fnuz ? 0x80u : 0x7Fu);
    return value == value ? encode_signed<Isa, kFp8>(magnitude, value) : nan;
  });
}

template <class Isa, Dtype kFp8>
void dequantize(const uint8_t* q, float scale, uint8_t* y, int64_t count) {
  map_runs<2 * Isa::kLanes, 1, 2>(q, y, count, [&](const uint8_t* from, uint8_t* to, int64_t) {
    typename Isa::F32 pair[2];
    load_float_pair<Isa, kFp8>(from, pair);
    store_floats<Isa, Dtype::bf16>(to, pair[0] * kFloatUnit<kFp8> * scale);
    store_floats<Isa, Dtype::bf16>(to + 2 * Isa::kLanes, pair[1] * kFloatUnit<kFp8> * scale);
  });
}

}  // namespace
}  // namespace genai_ops::cpu
