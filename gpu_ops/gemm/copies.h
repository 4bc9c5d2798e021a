// Kernels that copy a GEMM's operands between the form given and the form that a library takes.
// `from` and `to` have the same groups. Nothing of an empty group is read.
#pragma once

#include "core/groups.h"
#include "gpu_ops/queue.h"

namespace genai_ops::gpu {

// A staged group of x or w starts at a multiple of this many elements, and zeros fill each row up
// to one.
inline constexpr int64_t kStagedDepth = kPaddedRows.depth;

// Groups along K start anywhere, so their copies have gaps, and start at the multiple before.
constexpr GemmGroup staged_group(const GroupedGemm& gemm, int64_t index, Span span) {
  if (gemm.grouping.axis == GroupAxis::k) span.start -= span.start % kStagedDepth;
  return gemm.group(index, span);
}

// Copies x or w. FP8 may change type on the way: from e4m3fn to e4m3fnuz, which halves each value;
// to bf16; or to fp32, which applies the scales. fp16 may become fp32.
void copy_operand(const Queue& queue, const GroupedGemm& from, const GroupedGemm& to, bool is_w,
                  WeightLayout layout);

struct Vectors {
  bool x_scale, w_scale, bias;
};

// Each becomes adjacent fp32, row after row, with one scale for each of `to`'s blocks.
void copy_vectors(const Queue& queue, const GroupedGemm& from, const GroupedGemm& to,
                  Vectors which);

void pack(const Queue& queue, const PackProblem& problem);

// Writes the results that take no multiplying: the bias or zeros where K is 0, and
// Grouping::zero_rest.
void fill_idle_results(const Queue& queue, const GroupedGemm& gemm);

}  // namespace genai_ops::gpu
