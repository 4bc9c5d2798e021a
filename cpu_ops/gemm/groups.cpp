#include "cpu_ops/gemm/groups.h"

#include "core/groups.h"

namespace genai_ops::cpu {

std::vector<GemmGroup> list_groups(const GemmProblem& problem) {
  std::vector<GemmGroup> groups;
  const auto add = [&](GemmGroup group) {
    if (group.k == 0) group.x_scale = group.w_scale = {};
    if (group.m > 0 && group.n > 0) groups.push_back(group);
  };
  if (!problem.split) {
    for (int64_t i = 0; i < problem.group_count; ++i) add(problem.groups[i]);
    return groups;
  }
  const SplitGemm gemm(problem, problem.groups[0]);
  const Split& split = gemm.split;
  Span span{};
  for (int64_t i = 0; i < split.count; ++i) {
    if (split.cut != Cut::none) {
      const int64_t start = gemm.is_chained() ? span.start + span.size : 0;
      span = clamped_span(split.sizes, split.cumulative, i, start, gemm.total());
    }
    add(gemm.group(i, span));
    if (split.cut == Cut::padded_rows && split.zero_rest) add(gemm.rest(i, span));
  }
  if (split.cut == Cut::rows && split.zero_rest) add(gemm.rest(0, span));
  return groups;
}

}  // namespace genai_ops::cpu
