// From 4-bit and MX codes to pairs of bf16, in registers.
#pragma once

#include "core/codes.h"
#include "core/coding.h"
#include "gpu_ops/elements.h"

namespace genai_ops::gpu {

// A block's scale and zero as they are stored. Nothing here uses a value that it loads, so a thread
// that asks early does not wait for memory.
struct ScaleBits {
  GENAI_DEVICE static uint32_t at(const uint8_t* address, Dtype dtype) {
    if (dtype == Dtype::f32) return read<uint32_t>(address);
    return dtype == Dtype::bf16 || dtype == Dtype::f16 ? read<uint16_t>(address) : *address;
  }

  template <Dtype kElement>
  GENAI_DEVICE static ScaleBits of(const Coding& coding, int64_t row, uint32_t block) {
    if constexpr (kElement != Dtype::i4) return {*coding.scale.at(row, block), 0};
    return {at(coding.scale.at(row, block), coding.scale.dtype),
            coding.zero.data ? at(coding.zero.at(row, block), coding.zero.dtype) : 0};
  }

  uint32_t scale, zero;
};

// value = code * scale + zero
struct Affine {
  template <Dtype kElement>
  GENAI_DEVICE static Affine of(const Coding& coding, ScaleBits bits) {
    const Dtype dtype = coding.scale.dtype;
    if constexpr (kElement != Dtype::i4) {
      return {dtype == Dtype::e8m0 ? e8m0_value(bits.scale) : code_value(Dtype::e4m3fn, bits.scale),
              0};
    }
    const float scale = value_of(dtype, bits.scale);
    const bool is_a_point = coding.zero.dtype == Dtype::i8;
    return {scale,
            is_a_point ? -scale * int8_t(bits.zero) : value_of(coding.zero.dtype, bits.zero)};
  }

  float scale, zero;
};

// Code `index` of a word. It has no branch and no conversion, which a GPU does slowly. e4m3fn's NaN
// becomes 480.
template <Dtype kElement>
GENAI_DEVICE float code_in(uint32_t word, int index) {
  if constexpr (kElement == Dtype::i4) {
    // In a float whose last place is the code's, the code adds its own value.
    const int shift = index % 4 * 4;
    const uint32_t one = (150 - shift) << 23, nibbles = (word ^ 0x88888888) >> index / 4 * 16;
    return float_of(one | (nibbles & 15 << shift)) - (float_of(one) + 8);
  } else if constexpr (kElement == Dtype::e2m1) {
    // In an fp32's fields the bits keep their meaning, subnormals too, apart from the bias.
    return float_of(int32_t(word << (28 - 4 * index)) >> 6 & 0x81C00000) * 0x1p126f;
  } else {
    return float_of(int32_t(word << (24 - 8 * index)) >> 4 & 0x87F00000) * 0x1p120f;
  }
}

// `kFits` says that bf16 has room for both values' bits.
template <bool kFits = false>
GENAI_DEVICE uint32_t bf16_pair(float low, float high) {
#ifdef __HIP__
  if constexpr (kFits) return __builtin_amdgcn_perm(bits_of(high), bits_of(low), 0x07060302);
  using Pair = __bf16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, Pair{__bf16(low), __bf16(high)});
#else
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#endif
}

// The values of codes 2 * index and the next.
template <Dtype kElement>
GENAI_DEVICE uint32_t decoded_pair(uint32_t word, int index, Affine affine) {
  const auto value = [&](int i) {
    const float code = code_in<kElement>(word, i);
    return kElement == Dtype::i4 ? fmaf(code, affine.scale, affine.zero) : code * affine.scale;
  };
  return bf16_pair<kElement != Dtype::i4>(value(2 * index), value(2 * index + 1));
}

// kMixedBlockUnit codes.
template <Dtype kElement>
struct CodeRun {
  static constexpr int kWords = kMixedBlockUnit * bit_width(kElement) / 32,
                       kPairs = kMixedBlockUnit / 2;

  // One NaN among FP8 codes makes them all NaN, as it would their sum.
  GENAI_DEVICE static void decode(const uint32_t* words, const Coding& coding, ScaleBits bits,
                                  uint32_t (&pairs)[kPairs]) {
    constexpr int kInAWord = kPairs / kWords;
    if (kElement == Dtype::i4 && coding.has_fp8_table) {
      const float scale = -code_value(Dtype::e4m3fn, bits.scale);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const auto value = [&](int j) {
          return rounded_to_e4m3(code_in<kElement>(words[i / kInAWord], i % kInAWord * 2 + j) *
                                 scale);
        };
        pairs[i] = bf16_pair<true>(value(0), value(1));
      }
      return;
    }
    Affine affine = Affine::of<kElement>(coding, bits);
    uint32_t carries = 0;
#pragma unroll
    for (int i = 0; is_fp8(kElement) && i < kWords; ++i)
      carries |= (words[i] & 0x7F7F7F7F) + 0x01010101;
    if (carries & 0x80808080) affine.scale = float_of(kNanBits);
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[i] = decoded_pair<kElement>(words[i / kInAWord], i % kInAWord, affine);
  }
};

}  // namespace genai_ops::gpu
