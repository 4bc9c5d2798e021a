// Runs projections on rows in scratch space, for a mixture of experts and for a decoder block.
#pragma once

#include <span>

#include "core/backend.h"
#include "core/moe.h"
#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {

// Rows that have been through a projection's prologue.
struct ProjectionInput {
  Matrix rows;
  uint8_t* scales;
};

// Hands out scratch space; or with no `base`, counts it. Rows are padded, since kernels read whole
// vectors.
class Arena {
 public:
  explicit Arena(uint8_t* base) : base_(base) {}

  int64_t bytes() const { return bytes_; }
  Matrix take(int64_t rows, int64_t row_bytes);
  // One for each. A projection that takes what the one before it takes shares its input.
  void take_inputs(std::span<const Projection> projections, int64_t rows, ProjectionInput* inputs);
  // Two rows for each thread, of the longest of those inputs or more.
  Matrix take_spare_rows(int threads, int64_t longest = 0);

 private:
  uint8_t* base_;
  int64_t bytes_ = 0, deepest_ = 0;
};

// Puts `values` through each projection's prologue, into row `index` of `place`'s expert.
void prepare_row(const QuantizeKernels& kernels, std::span<const Projection> projections,
                 const ProjectionInput* inputs, const GroupPlace& place, int64_t index,
                 uint8_t* values, Dtype dtype, uint8_t* spare);

// The results lie side by side in `y`. Adjacent projections of one format run as one GEMM.
void project(const Kernels& kernels, std::span<const Projection> projections,
             const ProjectionInput* inputs, std::span<const GroupPlace> places, Matrix y,
             const Launch& launch);

}  // namespace genai_ops::cpu
