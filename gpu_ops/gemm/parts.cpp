#include "gpu_ops/gemm/parts.h"

#include <numeric>

namespace genai_ops::gpu {

std::vector<GroupedGemm> parts_of(const Queue& queue, const GemmProblem& problem) {
  std::vector<GroupedGemm> parts;
  for (const GemmGroup& group : std::span(problem.groups, problem.group_count)) {
    if (group.m == 0 || group.n == 0) continue;
    const GroupedGemm gemm(problem, group);
    fill_idle_results(queue, gemm);
    if (group.k == 0 || gemm.grouping.count == 0) continue;
    parts.push_back(gemm);
  }
  return parts;
}

GemmShape shape_of(const GemmProblem& problem, std::span<const GroupedGemm> parts) {
  const GroupedGemm& first = parts[0];
  GemmShape p{};
  p.x_dtype = first.x_dtype, p.w_dtype = first.w_dtype, p.y_dtype = first.y_dtype;
  p.w_layout = problem.w_layout, p.blocks = first.blocks, p.fast_accum = problem.fast_accum;
  p.grouped = problem.grouping || parts.size() > 1,
  p.groups_along_n = first.grouping.axis == GroupAxis::n;
  p.groups = int64_t(parts.size()) * first.grouping.count;
  p.least_k = INT64_MAX;
  for (const GroupedGemm& gemm : parts) {
    const Grouping& grouping = gemm.grouping;
    const GemmGroup& whole = gemm.whole;
    p.m += whole.m * (grouping.axis == GroupAxis::m ? 1 : grouping.count);
    p.n += whole.n * (grouping.axis == GroupAxis::n ? 1 : grouping.count);
    const int64_t k = grouping.axis == GroupAxis::k ? 1 : whole.k;
    p.least_k = std::min(p.least_k, k), p.most_k = std::max(p.most_k, whole.k);
    p.common_k = std::gcd(p.common_k, k);
    p.longest_side = std::max({p.longest_side, whole.m, whole.n, whole.k});
  }
  p.m = ceil_div(p.m, p.groups), p.n = ceil_div(p.n, p.groups);
  // No more groups than rows have any.
  if (first.grouping.axis == GroupAxis::m) p.groups = std::min(p.groups, first.whole.m);
  return p;
}

float stage_inputs(const Queue& queue, const GemmProblem& problem, std::span<GroupedGemm> parts,
                   const InputForm& form) {
  const float factor = factor_for(problem, parts[0], form);
  for (GroupedGemm& part : parts) part = with_staged_inputs(queue, problem, part, form);
  return factor;
}

}  // namespace genai_ops::gpu
