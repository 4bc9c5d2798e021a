// What the routing ops share: their checks, and the lowering of a scatter.
#pragma once

#include "core/arguments.h"
#include "core/ops.h"
#include "core/routing.h"

namespace genai_ops {

// Kernels number rows with 32 bits.
void require_few_rows(const Call& call, const Tensor& tensor, int64_t rows);

// The arguments are named `prefix` and then "start" or "end". `scored` ends in one size for each
// expert.
ExpertRange expert_range(const Call& call, std::optional<int64_t> start, std::optional<int64_t> end,
                         const std::string& prefix, const Tensor& scored);

// Counts whose sum says how many rows are in use. With none, all are.
struct RowsInUse {
  // From a `valid_token_count`, which may be left out.
  static RowsInUse up_to(Call& call, Handle valid_token_count, const Tensor& limiting);

  std::optional<Tensor> tensor;
  Counts counts{};
};

// Each index in use must lie within dimension `dim` of `indexed`.
Counts checked_indices(Call& call, Tensor& indices, const RowsInUse& in_use, const Tensor& indexed,
                       int64_t dim);

// Fills in the problem's `y`, and launches it. `y` is the caller's, and may overlap the `inputs`.
void scatter_add_into(Call& call, const Tensor& y, ScatterAddProblem problem,
                      const std::vector<Tensor>& inputs);

}  // namespace genai_ops
