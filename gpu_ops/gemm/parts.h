// The steps of a GEMM that every GPU back end takes, around its own selection and launch.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "gpu_ops/gemm/finish.h"
#include "gpu_ops/gemm/staging.h"

namespace genai_ops::gpu {

// The groups of a list, or the whole of a split, that have something to multiply. The others'
// results are written here.
std::vector<SplitGemm> parts_of(const Queue& queue, const GemmProblem& problem);

// What selection knows of a GEMM, whose groups' sizes may be on the device.
struct Outline {
  Dtype x_dtype, w_dtype;
  WeightLayout w_layout;
  ScaleBlocks blocks;
  bool grouped, cuts_columns, fast_accum;
  int64_t groups;
  int64_t m, n;             // Of an average group.
  int64_t least_k, most_k;  // Of any group that multiplies.
  int64_t common_k;         // Divides every group's K.
  int64_t longest_side;     // Any M, N or K.
  int64_t widest_store;     // Of 16-bit results, up to 8.
};

Outline outline_of(const GemmProblem& problem, std::span<const SplitGemm> parts);

// Stages the parts' inputs in place, and returns what their sums must be multiplied by.
float stage_inputs(const Queue& queue, const GemmProblem& problem, std::span<SplitGemm> parts,
                   const Form& form);

// Gives `launch` the staged parts with 16-bit results whose rows are aligned to `alignment` bytes,
// and then delivers those.
using Launch16 = std::function<void(std::span<const SplitGemm>, Finish)>;
void with_16_bit_results(const Queue& queue, std::span<const SplitGemm> parts, float factor,
                         int64_t alignment, const Launch16& launch);

}  // namespace genai_ops::gpu
