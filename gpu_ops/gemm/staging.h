// Brings a GEMM into the form that a library's kernels take. What has that form already is used in
// place, and the rest is copied on the device.
#pragma once

#include "gpu_ops/gemm/copies.h"

namespace genai_ops::gpu {

struct InputForm {
  Dtype x_dtype, w_dtype;  // fp32 operands have their scales applied.
  ScaleBlocks blocks;      // Scales are adjacent fp32, row after row, and so is the bias.
  bool keeps_layout;       // Preshuffled weights stay so; otherwise they become plain.
  // The kernels read scales at any strides, one for each row or each 128, and a bias of any type.
  bool reads_any_vectors = false;
};

// Rows further apart than this are copied together, since kernels count bytes in 32 bits.
inline constexpr int64_t kWidestRow = 1 << 22;

// The elements of K that both operands' 16-byte loads take together.
constexpr int64_t depth_unit(const InputForm& form) {
  return 16 / std::min(size_of(form.x_dtype), size_of(form.w_dtype));
}

// What the sums must be multiplied by, in that form.
float factor_for(const GemmProblem& problem, const GroupedGemm& gemm, const InputForm& form);

// Whether every operand has that form already.
bool needs_no_staging(const GemmProblem& problem, const GroupedGemm& gemm, const InputForm& form);

// In the result, x and w are aligned to 16 bytes and may be read up to a multiple of depth_unit.
// Its groups are those of staged_group.
GroupedGemm with_staged_inputs(const Queue& queue, const GemmProblem& problem,
                               const GroupedGemm& gemm, const InputForm& form);

}  // namespace genai_ops::gpu
