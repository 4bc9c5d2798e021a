// Brings a GEMM into the form that a library's kernels take. What has that form already is used in
// place, and the rest is copied on the device.
#pragma once

#include "gpu_ops/gemm/copies.h"

namespace genai_ops::gpu {

struct Form {
  Dtype x_dtype, w_dtype;  // fp32 operands have their scales applied.
  ScaleBlocks blocks;      // Scales are adjacent fp32, row after row, and so is the bias.
  bool keeps_layout;       // Preshuffled weights stay so; otherwise they become plain.
};

// Rows further apart than this are copied together, since kernels count bytes in 32 bits.
inline constexpr int64_t kWidestRow = 1 << 22;

// The elements of K that both operands' 16-byte loads take together.
constexpr int64_t depth_unit(const Form& form) {
  return 16 / std::min(size_of(form.x_dtype), size_of(form.w_dtype));
}

// Carries out GemmProblem::quantize_x, if it is set.
SplitGemm with_quantized_x(const Queue& queue, const GemmProblem& problem, SplitGemm gemm);

// What the sums must be multiplied by, in that form.
float factor_for(const GemmProblem& problem, const SplitGemm& gemm, const Form& form);

// In the result, x and w are aligned to 16 bytes and may be read up to a multiple of depth_unit.
// Its groups are those of staged_group.
SplitGemm with_staged_inputs(const Queue& queue, const GemmProblem& problem, const SplitGemm& gemm,
                             const Form& form);

// The most 16-bit results that one store can take, up to 8, where they need only 2-byte alignment.
int64_t widest_store(const SplitGemm& gemm);

// A place for results of 16 bits, with aligned rows: y itself where that will do.
class StagedResults {
 public:
  StagedResults(const Queue& queue, const SplitGemm& gemm, int64_t alignment);

  // The GEMM that writes to the place: for fp32, to that of the high or the low halves.
  SplitGemm gemm(bool low_halves) const;
  void deliver(const Queue& queue) const;

 private:
  SplitGemm given_, staged_;
  int64_t low_bytes_ = 0;
};

}  // namespace genai_ops::gpu
