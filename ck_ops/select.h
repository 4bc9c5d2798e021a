// From a problem to a kernel, and to its slices of K. These are pure functions.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "ck_ops/instance.h"
#include "core/mixed.h"
#include "gpu_ops/gemm/parts.h"

namespace genai_ops::ck_ops {

using gpu::GemmShape;

struct Selection {
  Instance instance;
  gpu::InputForm form;
  int64_t slice_k;  // All of K, or more, where it is not split.
};

// The types and the scales decide the family, and gpu_ops/gemm/select.h the row and the slices.
// `split_k` is the caller's wish, or 1 for none.
Selection select(std::span<const Instance> instances, const GemmShape& problem, int64_t split_k,
                 const gpu::Machine& machine, std::string_view choice);

// The same, with all of K in one slice.
Selection select_unsplit(std::span<const Instance> instances, const GemmShape& problem,
                         const gpu::Machine& machine, std::string_view choice);

// For a mixed-input GEMM with no groups, if a tile reads its codes in place.
std::optional<Selection> select_mixed(std::span<const Instance> instances, const GemmShape& problem,
                                      const MixedInputs& inputs, const gpu::Machine& machine,
                                      std::string_view choice);

// Whether FP8 weights of this depth, with scales by row, had better be preshuffled.
bool prefers_preshuffled(std::span<const Instance> instances, int64_t k);

}  // namespace genai_ops::ck_ops
