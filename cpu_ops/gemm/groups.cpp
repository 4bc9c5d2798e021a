// Spells out a problem's groups, which on the CPU needs no wait.
#include "core/groups.h"
#include "cpu_ops/gemm/select.h"

namespace genai_ops::cpu {

Span next_span(const GroupedGemm& gemm, int64_t index, Span previous, bool reads_sizes) {
  const Grouping& grouping = gemm.grouping;
  if (grouping.axis == GroupAxis::none) return {};
  const int64_t start = gemm.is_chained() ? previous.start + previous.size : 0;
  if (reads_sizes)
    return clamped_span(grouping.sizes, grouping.cumulative, index, start, gemm.total());
  return {start, (gemm.total() - start) / (gemm.is_chained() ? grouping.count - index : 1)};
}

std::vector<GemmGroup> list_groups(const GemmProblem& problem, bool reads_sizes) {
  std::vector<GemmGroup> groups;
  const auto add = [&](GemmGroup group) {
    if (group.k == 0) group.x_scale = group.w_scale = {};
    if (group.m > 0 && group.n > 0) groups.push_back(group);
  };
  if (!problem.grouping) {
    for (int64_t i = 0; i < problem.group_count; ++i) add(problem.groups[i]);
    return groups;
  }
  const GroupedGemm gemm(problem, problem.groups[0]);
  const Grouping& grouping = gemm.grouping;
  Span span{};
  for (int64_t i = 0; i < grouping.count; ++i) {
    span = next_span(gemm, i, span, reads_sizes);
    add(gemm.group(i, span));
    if (grouping.axis == GroupAxis::padded_m && grouping.zero_rest) add(gemm.rest(i, span));
  }
  if (grouping.axis == GroupAxis::m && grouping.zero_rest) add(gemm.rest(0, span));
  return groups;
}

}  // namespace genai_ops::cpu
