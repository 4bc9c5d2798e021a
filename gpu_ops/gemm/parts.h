// The steps of a GEMM that every GPU back end takes, around its own selection and launch.
#pragma once

#include <span>
#include <vector>

#include "gpu_ops/gemm/staging.h"

namespace genai_ops::gpu {

// The groups of a list, or the whole of a Grouping, that have something to multiply. The others'
// results are written here.
std::vector<GroupedGemm> parts_of(const Queue& queue, const GemmProblem& problem);

// What selection knows of a GEMM, whose groups' sizes may be on the device.
struct GemmShape {
  Dtype x_dtype, w_dtype, y_dtype;
  WeightLayout w_layout;
  ScaleBlocks blocks;
  bool grouped, groups_along_n, fast_accum;
  int64_t groups;
  int64_t m, n;             // Of an average group.
  int64_t least_k, most_k;  // Of any group that multiplies.
  int64_t common_k;         // Divides every group's K.
  int64_t longest_side;     // Any M, N or K.
};

GemmShape shape_of(const GemmProblem& problem, std::span<const GroupedGemm> parts);

// Stages the parts' inputs in place, and returns what their sums must be multiplied by.
float stage_inputs(const Queue& queue, const GemmProblem& problem, std::span<GroupedGemm> parts,
                   const InputForm& form);

}  // namespace genai_ops::gpu
