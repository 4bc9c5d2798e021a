// NVIDIA's mma.sync, which every GPU since sm_80 has: 16 x 8 sums over 32 bytes of K, of bf16,
// fp16 or int8.
//
// Lane l holds parts of row l / 4 and of the row 8 below it (`a`, alternately), of column l / 4
// (`b`), and the sums of those two rows with columns 2 * (l % 4) and the next. Lanes with the same
// l % 4 hold the same places of K.
#pragma once

#include "gpu_ops/platform.h"

namespace genai_ops::gpu {

static_assert(kWave == 32);

#ifdef __HIP__
// Only the simulator runs this branch, and gpu_sim/mma.cpp has the model.
using FourWords = uint32_t __attribute__((vector_size(16)));
extern "C" __device__ __attribute__((visibility("default"))) FourWords
genai_ops_sim_mma(FourWords a, FourWords b, FourWords sums, Dtype operands);

template <Dtype kOperands, class Sum>
GENAI_DEVICE void mma(Sum (&sums)[4], uint4 a, uint2 b) {
  const FourWords result = genai_ops_sim_mma(FourWords{a.x, a.y, a.z, a.w}, FourWords{b.x, b.y},
                                             __builtin_bit_cast(FourWords, sums), kOperands);
  __builtin_memcpy(sums, &result, sizeof(result));
}

// Two bf16 values times a power of two.
GENAI_DEVICE uint32_t bf16_pair_times(uint32_t pair, uint16_t factor) {
  const auto times = [&](uint32_t high_half) {
    return __float_as_uint(__uint_as_float(high_half) * __uint_as_float(uint32_t{factor} << 16));
  };
  return (times(pair & 0xFFFF0000) & 0xFFFF0000) | times(pair << 16) >> 16;
}
#else
#define GENAI_MMA(shape, types, sum)                                              \
  asm volatile("mma.sync.aligned." shape ".row.col." types                        \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

template <Dtype kOperands, class Sum>
GENAI_DEVICE void mma(Sum (&sums)[4], uint4 a, uint2 b) {
  if constexpr (kOperands == Dtype::i8) {
    GENAI_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  } else if constexpr (kOperands == Dtype::f16) {
    GENAI_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else {
    GENAI_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  }
}

GENAI_DEVICE uint32_t bf16_pair_times(uint32_t pair, uint16_t factor) {
  constexpr uint32_t kMinusZeros = 0x80008000;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factor * 0x10001u), "r"(kMinusZeros));
  return pair;
}
#endif

}  // namespace genai_ops::gpu
