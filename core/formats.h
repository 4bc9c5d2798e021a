// The formats of a quantized weight, one row each. Validation reads them here, and Python reads
// them as `_core.FORMATS`, for its recipes, references, checkpoints, benchmarks and tests.
#pragma once

#include "core/scaling.h"

namespace genai_ops {

struct Format {
  const char* name;
  Dtype element;  // Any FP8 type may stand in for another.
  ScaleBlock block;
  Dtype activations;  // What the weight is multiplied with. A float type is not quantized.
  ScaleBlock activation_block;
  ScaleRule rule = kDividingRule;
  Dtype scale = Dtype::f32;
  bool tensor_scale = false;  // One more fp32, which divides every scale.

  // Whether it takes the mixed-input GEMM of mixed.h.
  constexpr bool is_mixed() const { return block.rows == 1 && block.depth; }

  // Whether both operands are FP8, with no scale that varies along K.
  constexpr bool has_fp8_rows() const { return is_fp8(activations) && !block.depth; }

  // Of a weight of n by k, with its scales.
  constexpr int64_t bits(int64_t n, int64_t k) const {
    return n * k * bit_width(element) + block.down(n) * block.along(k) * bit_width(scale) +
           tensor_scale * bit_width(Dtype::f32);
  }
};

inline constexpr Format kFormats[] = {
    {"rowwise", Dtype::e4m3fn, kPerRow, Dtype::e4m3fn, kPerRow},
    {"weight-only", Dtype::e4m3fn, kPerRow, Dtype::bf16, kPerRow},
    {"groupwise", Dtype::e4m3fn, kPerSquare, Dtype::e4m3fn, kPerGroup, kMultiplyingRule},
    {"tensorwise", Dtype::e4m3fn, kPerTensor, Dtype::e4m3fn, kPerTensor},
    {"int8", Dtype::i8, kPerRow, Dtype::i8, kPerRow, kLowFloorDividingRule},
    // A checkpoint may bring other blocks, scales of any float type, and zero points.
    {"int4", Dtype::i4, {1, 32}, Dtype::bf16, kPerRow, {}, Dtype::bf16},
    {"mxfp4", Dtype::e2m1, {1, 32}, Dtype::bf16, kPerRow, {}, Dtype::e8m0},
    {"nvfp4", Dtype::e2m1, {1, 16}, Dtype::bf16, kPerRow, {}, Dtype::e4m3fn, true},
    {"mxfp8", Dtype::e4m3fn, {1, 32}, Dtype::bf16, kPerRow, {}, Dtype::e8m0},
};

}  // namespace genai_ops
