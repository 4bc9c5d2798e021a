// Elements in registers: loads, stores, and conversions to and from fp32.
#pragma once

#include <type_traits>

#include "gpu_ops/platform.h"

namespace genai_ops::gpu {

inline constexpr uint32_t kSignBit = 0x80000000u, kInfinityBits = 0x7F800000u;
inline constexpr uint32_t kNanBits = 0x7FC00000u;

GENAI_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
GENAI_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }
// Without their signs, floats order as their bits do, with NaN on top.
GENAI_DEVICE uint32_t magnitude_bits(float value) { return bits_of(value) & ~kSignBit; }

// Rounds to nearest even.
GENAI_DEVICE uint16_t bf16_bits(float value) {
  const uint32_t bits = bits_of(value);
  return (value == value ? bits + 0x7FFF + (bits >> 16 & 1) : kNanBits) >> 16;
}

// `kCount` elements of `kSize` bytes. One alone may lie anywhere; more are aligned to their whole
// size, or to 16 bytes.
template <int kCount, int kSize>
struct Packed {
  static constexpr int kBytes = kCount * kSize, kPerWord = 4 / kSize;
  using Element =
      std::conditional_t<kSize == 4, uint32_t, std::conditional_t<kSize == 2, uint16_t, uint8_t>>;

  GENAI_DEVICE static Packed load(const uint8_t* from) {
    if constexpr (kCount > 1) {
      return *reinterpret_cast<const Packed*>(from);
    } else {
      return {read<Element>(from)};
    }
  }

  GENAI_DEVICE void store(uint8_t* to) const {
    if constexpr (kCount > 1) {
      *reinterpret_cast<Packed*>(to) = *this;
    } else {
      write(to, 0, Element(words[0]));
    }
  }

  GENAI_DEVICE uint32_t get(int index) const {
    return words[index / kPerWord] >> index % kPerWord * 8 * kSize & ~0u >> (32 - 8 * kSize);
  }
  // The element must be zero so far.
  GENAI_DEVICE void set(int index, uint32_t bits) {
    words[index / kPerWord] |= bits << index % kPerWord * 8 * kSize;
  }

  alignas(kBytes < 4 ? 4 : kBytes < 16 ? kBytes : 16) uint32_t words[(kBytes + 3) / 4];
};

template <int kCount, Dtype kType>
using Elements = Packed<kCount, size_of(kType)>;

inline constexpr int kChunk = 16;
using Chunk = Packed<kChunk, 1>;

// In one load where that is possible. Zeros follow the last of `bytes_left`.
GENAI_DEVICE Chunk load_chunk(const uint8_t* from, int64_t bytes_left) {
  if (bytes_left >= kChunk && reinterpret_cast<uintptr_t>(from) % kChunk == 0) {
    return Chunk::load(from);
  }
  Chunk chunk{};
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk.set(i, i < bytes_left ? from[i] : 0);
  return chunk;
}

// For bf16, fp16 and fp32.
GENAI_DEVICE float value_of(Dtype dtype, uint32_t bits) {
  return dtype == Dtype::f16 ? f16_value(bits) : float_of(dtype == Dtype::bf16 ? bits << 16 : bits);
}
GENAI_DEVICE uint32_t rounded_bits(Dtype dtype, float value) {
  if (dtype == Dtype::f32) return bits_of(value);
  return dtype == Dtype::f16 ? f16_bits(value) : bf16_bits(value);
}
GENAI_DEVICE float read_float(const uint8_t* array, Dtype dtype, int64_t index) {
  return value_of(
      dtype, dtype == Dtype::f32 ? read<uint32_t>(array, index) : read<uint16_t>(array, index));
}

GENAI_DEVICE void write_bits(uint8_t* array, Dtype dtype, int64_t index, uint32_t bits) {
  dtype == Dtype::f32 ? write(array, index, bits) : write(array, index, uint16_t(bits));
}

// Any FP8 format, exactly.
GENAI_DEVICE float fp8_value(const Fp8Format& format, uint32_t code) {
  const uint32_t magnitude = code & 0x7F;
  // In an fp32's fields the bits keep their meaning, subnormals too, apart from the bias.
  float value = float_of(magnitude << (23 - format.mantissa_bits)) *
                float_of((254 - format.exponent_bias) << 23);
  if (value > format.largest) value = float_of(magnitude == 0x7C ? kInfinityBits : kNanBits);
  return float_of(format.fnuz && code == 0x80 ? kNanBits : bits_of(value) | (code & 0x80) << 24);
}

// Saturates. Rounds to nearest even, or, given 16 bits of noise, at random.
GENAI_DEVICE uint32_t fp8_code(const Fp8Format& format, float value, int32_t noise = -1) {
  const int dropped = 23 - format.mantissa_bits;
  const float magnitude = fminf(fabsf(value), format.largest);
  const uint32_t smallest_normal = (128 - format.exponent_bias) << 23;
  const uint32_t binade = max(bits_of(magnitude) & kInfinityBits, smallest_normal);
  // The last place of this float is the format's spacing, so adding it makes the hardware round.
  const uint32_t rounder = binade + (dropped << 23);
  uint32_t spacings = bits_of(magnitude + float_of(rounder)) - rounder;
  if (noise >= 0) {
    const float per_spacing = float_of(((254 + 16 + format.mantissa_bits) << 23) - binade);
    spacings = (int32_t(magnitude * per_spacing) + noise) >> 16;
  }
  const uint32_t code = spacings + ((binade - smallest_normal) >> dropped);
  if (value != value) return format.fnuz ? 0x80 : 0x7F;
  return format.fnuz && code == 0 ? 0 : code | (bits_of(value) >> 24 & 0x80);
}

}  // namespace genai_ops::gpu
