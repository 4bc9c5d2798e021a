// Adds a table's row to sums, a unit at a time: as many elements as one vector of loads gives.
#pragma once

#include "cpu_ops/isa/common/convert.h"
#include "cpu_ops/tbe/kernels.h"

namespace genai_ops::cpu {
namespace {

template <int kParity>
struct EveryOtherTwice {
  static constexpr int lane(int i) { return (i & ~1) + kParity; }
};

template <int kLanes, int kHalf>
struct Interleaved {
  static constexpr int lane(int i) { return kHalf * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};

template <class Isa, RowFormat kFormat>
struct RowDecoder {
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  using I32 = typename Isa::I32;
  static constexpr int kBits = code_bits(kFormat), kHeader = header_bytes(kFormat);
  static constexpr int kVectors = kBits < 8 ? 8 / kBits : 1;
  static constexpr int kElements = kVectors * Isa::kLanes, kBytes = kElements * kBits / 8;

  GENAI_INLINE explicit RowDecoder(TableFp8 fp8)
      : shift(23 - fp8.mantissa_bits),
        rebias(splat<U32>(power_of_two_bits(-fp8.exponent_bias))),
        smallest_normal(F32(rebias + (1 << 23))) {}

  GENAI_INLINE void start(const uint8_t* row, const float* weight) {
    if constexpr (kHeader) {
      const F32 both = read_header(row);
      set_header(weight ? both * *weight : both);
    } else {
      scale = splat<F32>(weight ? *weight : 1.0f);
    }
  }

  // The scale in each even lane, and the bias in each odd one.
  GENAI_INLINE static F32 read_header(const uint8_t* row) {
    const U32 halves = splat<U32>(load<uint32_t>(row));
    return Isa::load_f16(reinterpret_cast<const uint8_t*>(&halves));
  }

  GENAI_INLINE void set_header(F32 both) {
    scale = shuffle<EveryOtherTwice<0>>(both, both), bias = shuffle<EveryOtherTwice<1>>(both, both);
  }

  // Narrow codes leave element i in vector i % kVectors, until `put_in_order`.
  GENAI_INLINE void add(const uint8_t* codes, F32* sums) const {
    if constexpr (kHeader) {
      const U32 bytes = Isa::load_u8(codes);
      GENAI_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        const F32 code = low_code(bytes >> i * kBits, i + 1 == kVectors);
        sums[i] = in_a_register(Isa::fma(scale, code, sums[i] + bias));
      }
    } else {
      sums[0] = Isa::fma(scale, floats(codes), sums[0]);
    }
  }

  GENAI_INLINE static void put_in_order(F32* sums) {
    for (int round = 1; round < kVectors; round *= 2) {
      F32 before[kVectors];
      GENAI_UNROLL
      for (int i = 0; i < kVectors; ++i) before[i] = sums[i];
      GENAI_UNROLL
      for (int i = 0; i < kVectors / 2; ++i) {
        const F32 even = before[i], odd = before[i + kVectors / 2];
        sums[2 * i] = shuffle<Interleaved<Isa::kLanes, 0>>(even, odd);
        sums[2 * i + 1] = shuffle<Interleaved<Isa::kLanes, 1>>(even, odd);
      }
    }
  }

  GENAI_INLINE static F32 low_code(U32 codes, bool is_alone) {
    if constexpr (kBits == 4 && requires { Isa::low_nibbles(codes); }) {
      if (!is_alone) return Isa::low_nibbles(codes);
    }
    return __builtin_convertvector(I32(is_alone ? codes : codes & ((1 << kBits) - 1)), F32);
  }

  GENAI_INLINE F32 floats(const uint8_t* from) const {
    if constexpr (kFormat == RowFormat::fp8) {
      // As decode_magnitude, for a format that is known only at run time.
      const U32 code = Isa::load_u8(from);
      const F32 as_normal = F32(((code & 0x7F) << shift) + rebias);
      const F32 magnitude = min(as_normal, as_normal - smallest_normal + as_normal);
      return F32(U32(magnitude) | ((code << 24) & kSignBit));
    } else {
      return load_floats<Isa, kFormat == RowFormat::f32   ? Dtype::f32
                              : kFormat == RowFormat::f16 ? Dtype::f16
                                                          : Dtype::bf16>(from);
    }
  }

  int shift;
  U32 rebias;
  F32 smallest_normal, scale{}, bias{};
};

}  // namespace
}  // namespace genai_ops::cpu
