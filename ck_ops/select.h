// From a problem to an instance. These are pure functions.
#pragma once

#include <span>

#include "ck_ops/instance.h"
#include "gpu_ops/gemm/staging.h"

namespace genai_ops::ck_ops {

// What selection knows of a GEMM, whose groups' sizes may be on the device.
struct Outline {
  Dtype x_dtype, w_dtype;
  WeightLayout w_layout;
  ScaleBlocks blocks;
  bool grouped;
  int64_t groups;
  int64_t m, n;             // Of an average group.
  int64_t least_k, most_k;  // Of any group that multiplies.
  int64_t common_k;         // Divides every group's K.
  int64_t widest_store;
};

struct Selection {
  const Instance& instance;
  gpu::Form form;
};

// The types and the scales decide the family. Its rows go from small to large. Of those that can
// run the problem and make at least their `min_tiles` tiles of it, the first whose `max_m` is not
// passed wins, or else the last. The instance named `choice` wins wherever it can run.
Selection select(std::span<const Instance> instances, Dtype own_fp8, const Outline& problem,
                 const char* choice);

constexpr bool needs_table(Family family) {
  return family == Family::rowwise_grouped || family == Family::bf16_grouped ||
         family == Family::f32_grouped;
}

}  // namespace genai_ops::ck_ops
