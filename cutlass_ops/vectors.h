// Reads the scales and the bias where the caller has them, at any stride and in any type. Past the
// last row each gives that row's value again, for results that are never stored.
#pragma once

#include "cutlass_ops/tiling.h"
#include "gpu_ops/elements.h"

namespace genai_ops::cutlass_ops {

// What a row of X or of W does to its sums. Nothing here uses a value that it loads, so a thread
// that asks early does not wait for memory.
struct Factors {
  // Block scales are applied in the main loop.
  template <bool kBlockScaled>
  GENAI_DEVICE static Factors of_x(const GemmGroup& group, const Epilogue& epilogue, int64_t row) {
    const bool has_scale = !kBlockScaled && group.x_scale.data;
    return {has_scale ? group.x_scale.get(min(row, group.m - 1)) : epilogue.factor, 0};
  }

  template <bool kBlockScaled>
  GENAI_DEVICE static Factors of_w(const GemmGroup& group, const Epilogue& epilogue, int64_t row) {
    row = min(row, group.n - 1);
    const bool has_scale = !kBlockScaled && group.w_scale.data;
    const bool is_wide = epilogue.bias_dtype == Dtype::f32;
    // Adding -0 changes nothing, not even the sign of a zero.
    Factors factors{has_scale ? group.w_scale.get(row) : 1, is_wide ? gpu::kSignBit : 0x8000};
    if (group.bias && is_wide) factors.bias_bits = read<uint32_t>(group.bias, row);
    if (group.bias && !is_wide) factors.bias_bits = read<uint16_t>(group.bias, row);
    return factors;
  }

  GENAI_DEVICE float bias(const Epilogue& epilogue) const {
    return gpu::value_of(epilogue.bias_dtype, bias_bits);
  }

  float scale;
  uint32_t bias_bits;
};

// Each step is rounded by itself, as on every back end.
template <bool kBlockScaled, class Sum>
GENAI_DEVICE float result_of(Sum sum, float x_scale, float w_scale, float bias) {
  return __fadd_rn(kBlockScaled ? sum : __fmul_rn(__fmul_rn(sum, x_scale), w_scale), bias);
}

// Two results as bf16 or fp16.
GENAI_DEVICE uint32_t rounded_pair(Dtype dtype, float low, float high) {
  uint32_t pair;
  if (dtype == Dtype::f16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

}  // namespace genai_ops::cutlass_ops
