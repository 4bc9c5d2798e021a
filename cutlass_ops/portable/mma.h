// mma.sync: 16 x 8 sums over 32 bytes of K.
//
// Lane l holds parts of row l / 4 and of the row 8 below it (`a`, alternately), of column l / 4
// (`b`), and the sums of those two rows with columns 2 * (l % 4) and the next. Lanes with the same
// l % 4 hold the same places of K.
#pragma once

#include "gpu_ops/platform.h"

namespace genai_ops::cutlass_ops {

// Hopper lacks the instruction, and its assembler's stand-in takes more registers than ours.
#if __CUDA_ARCH__ >= 890 && __CUDA_ARCH__ != 900 && CUDART_VERSION >= 12040
inline constexpr bool kMultipliesFp8 = true;
#else
inline constexpr bool kMultipliesFp8 = false;
#endif

#define GENAI_MMA(shape, types, sum)                                     \
  asm("mma.sync.aligned." shape ".row.col." types                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

template <Dtype kOperands, class Sum>
GENAI_DEVICE void mma(Sum (&sums)[4], uint4 a, uint2 b) {
  if constexpr (kOperands == Dtype::i8) {
    GENAI_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  } else if constexpr (kOperands == Dtype::e4m3fn) {
    GENAI_MMA("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  } else if constexpr (kOperands == Dtype::f16) {
    GENAI_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else {
    GENAI_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  }
}
#undef GENAI_MMA

// Four matrices of 8 rows of 16 bytes. Each lane gives the address of one row, and gets its four
// bytes of row l / 4 of each.
GENAI_DEVICE uint4 load_matrices(uint32_t address) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

GENAI_DEVICE uint32_t bf16_pair_fma(uint32_t a, uint16_t factor, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(factor * 0x10001u), "r"(c));
  return a;
}

// Four e4m3fn codes as bf16, exactly. Half of the work is floating-point, so that the integer units
// keep up with the tensor cores.
GENAI_DEVICE uint2 widened(uint32_t codes) {
  const auto pair = [&](uint32_t bytes_and_signs) {
    constexpr uint32_t kMinusZeros = 0x80008000;
    constexpr uint16_t kTwoToThe120 = (127 + 120) << 7;
    uint32_t extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(bytes_and_signs));
    // In bf16's fields the bits keep their meaning, apart from the bias.
    const uint32_t values = bf16_pair_fma(extended << 4 & 0x87F087F0, kTwoToThe120, kMinusZeros);
    // NaN's code has become 480, and only that overflows here. Infinity times zero is NaN.
    constexpr uint16_t kOverflows480 = 0x7B0E;
    return bf16_pair_fma(bf16_pair_fma(values, kOverflows480, kMinusZeros), 0, values);
  };
  return {pair(0x9180), pair(0xB3A2)};
}

}  // namespace genai_ops::cutlass_ops
