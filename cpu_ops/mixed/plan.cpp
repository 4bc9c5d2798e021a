#include "cpu_ops/mixed/plan.h"

#include "cpu_ops/gemm/select.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

MixedBlocking with_choice(MixedBlocking blocking, std::string_view choice) {
  if (choice == "blocking_dots") blocking.direct_limit *= 3;
  if (choice == "blocking_tiles") blocking.direct_limit = 0;
  if (choice == "blocking_short") blocking.block_rows /= 2;
  if (choice == "blocking_tall") blocking.block_rows *= 2;
  if (choice == "blocking_narrow") blocking.block_columns /= 2;
  if (choice == "blocking_wide") blocking.block_columns *= 2;
  return blocking;
}

// The first block of a group.
MixedBlock shape_block(const MixedGroup& group, const MixedKernels& kernels,
                       const MixedBlocking& blocking, int threads) {
  const int per_word = kernels.elements_per_word;
  MixedBlock block{};
  block.group = &group;
  block.step = group.k ? kernels.of(group.ws.element).step_of(group.ws) : kRun;
  block.steps = group.k / block.step;
  // Only staging rounds each value as the table does.
  block.is_direct = group.k == 0 || (group.m <= blocking.direct_limit && !group.ws.has_fp8_table);
  block.task_columns = kColumnUnit;
  if (block.is_direct) {
    block.rows = std::min<int64_t>(group.m, blocking.block_rows);
    block.slice_depth = group.k, block.slices = 1;
    // One line more than a row needs puts the rows in different cache sets.
    block.slice_words = round_up(group.k / per_word, 16) + kCacheLine / sizeof(Word);
    return block;
  }
  block.slice_words = blocking.strip_words, block.slice_depth = blocking.strip_words * per_word;
  block.slices = ceil_div(group.k, block.slice_depth);
  const int64_t row_words = block.slices * block.slice_words;
  block.rows = even_part(group.m, std::min<int64_t>(blocking.block_rows, kPassWords / row_words),
                         blocking.tile_rows);
  // Wide tasks pay for fetching x. While all of x stays in L2, narrow ones read w in longer runs.
  if (block.rows * row_words > 2 * blocking.block_rows * blocking.strip_words) {
    block.task_columns = even_part(group.n, blocking.block_columns, kColumnUnit, threads);
  }
  return block;
}

void append(MixedPlan& plan, MixedBlock block) {
  const int64_t words = block.padded_rows * block.slices * block.slice_words;
  const int64_t budget = kPassWords * ceil_div(plan.threads, 8);
  if (plan.passes.empty() || plan.passes.back().words + words > budget) plan.passes.emplace_back();
  MixedPass& pass = plan.passes.back();
  block.first_word = pass.words, pass.words += words;
  block.first_step = pass.steps, pass.steps += block.padded_rows * block.steps;
  block.first_unit = pass.units, pass.units += block.padded_rows;
  block.first_task = pass.tasks, pass.tasks += ceil_div(block.group->n, block.task_columns);
  pass.blocks.push_back(block);
}

}  // namespace

std::vector<MixedGroup> list_mixed_groups(const GemmProblem& problem, const Launch& launch) {
  std::vector<MixedGroup> groups;
  if (!problem.group_count) return groups;
  const MixedGemm gemm(problem, problem.groups[0]);
  const auto add = [&](const MixedGroup& group) {
    if (group.m > 0 && group.n > 0) groups.push_back(group);
  };
  Span span{};
  for (int64_t i = 0, sum = 0; i < gemm.grouping.count; ++i, sum += gemm.padded_size(span.size)) {
    span = next_span(gemm, i, span, !launch.explainer);
    const GroupPlace place = launch.explainer ? GroupPlace{i, span, 0} : gemm.place(i, span, sum);
    if (launch.explainer || gemm.fits(place)) {
      add(gemm.group(place));
    } else if (launch.clamp_flag) {
      *launch.clamp_flag = 1;
    }
  }
  if (gemm.grouping.zero_rest) add({gemm.rest(0, span), {}, {}});
  return groups;
}

MixedPlan plan_mixed(const std::vector<MixedGroup>& groups, const MixedKernels& kernels,
                     std::string_view choice, int threads) {
  const MixedBlocking blocking = with_choice(kernels.blocking, choice);
  double work = 0;
  for (const MixedGroup& group : groups) work += double(group.n) * group.k * (0.5 + group.m / 8.0);
  MixedPlan plan{threads_for(work, threads), {}};
  for (const MixedGroup& group : groups) {
    MixedBlock block = shape_block(group, kernels, blocking, plan.threads);
    for (const int64_t rows = block.rows; block.first_row < group.m; block.first_row += rows) {
      block.rows = std::min(rows, group.m - block.first_row);
      block.padded_rows = round_up(block.rows, block.is_direct ? 1 : blocking.row_unit);
      append(plan, block);
    }
  }
  return plan;
}

Step step_of(const MixedPlan& plan) {
  if (plan.passes.empty()) return "gemm";
  const MixedBlock& first = plan.passes[0].blocks[0];
  Step step(first.is_direct ? "mixed direct" : "mixed strips", first.rows, first.task_columns,
            first.slice_depth, 0);
  for (const MixedPass& pass : plan.passes) step.blocks += pass.tasks;
  return step;
}

}  // namespace genai_ops::cpu
