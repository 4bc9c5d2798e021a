// Chooses how to run a mixed-input GEMM. It looks at sizes and touches no operand.
#pragma once

#include <string_view>
#include <vector>

#include "core/backend.h"
#include "cpu_ops/mixed/kernels.h"

namespace genai_ops::cpu {

// Rows of one group's x that are arranged together. A task multiplies them by some rows of w.
struct MixedBlock {
  const MixedGroup* group;
  int64_t first_row, rows, padded_rows;
  bool is_direct;
  // Direct kernels read x as [row][word], and strip kernels as [slice of K][row][word].
  int64_t slice_depth, slice_words, slices;
  int64_t step, steps;  // Its depth, and how many a row has.
  int64_t task_columns;
  // Places within the block's pass.
  int64_t first_word, first_step, first_unit, first_task;
};

// Blocks whose arranged rows share the scratch space at one time.
struct MixedPass {
  std::vector<MixedBlock> blocks;
  int64_t words = 0, steps = 0, units = 0, tasks = 0;
};

struct MixedPlan {
  int threads;
  std::vector<MixedPass> passes;
};

// Tasks are a multiple of this wide.
inline constexpr int64_t kColumnUnit = 4 * kPanelRows;

// As list_groups. A group whose scales are not all there is left out, and flagged.
std::vector<MixedGroup> list_mixed_groups(const GemmProblem& problem, const Launch& launch);

// `threads` changes only who computes an element, never the order of its sum.
MixedPlan plan_mixed(const std::vector<MixedGroup>& groups, const MixedKernels& kernels,
                     std::string_view choice, int threads);

Step step_of(const MixedPlan& plan);

}  // namespace genai_ops::cpu
