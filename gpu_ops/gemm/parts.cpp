#include "gpu_ops/gemm/parts.h"

#include <numeric>

namespace genai_ops::gpu {

std::vector<SplitGemm> parts_of(const Queue& queue, const GemmProblem& problem) {
  std::vector<SplitGemm> parts;
  for (const GemmGroup& group : std::span(problem.groups, problem.group_count)) {
    if (group.m == 0 || group.n == 0) continue;
    const SplitGemm gemm(problem, group);
    fill_idle_results(queue, gemm);
    if (group.k == 0 || gemm.split.count == 0) continue;
    parts.push_back(with_quantized_x(queue, problem, gemm));
  }
  return parts;
}

Outline outline_of(const GemmProblem& problem, std::span<const SplitGemm> parts) {
  const SplitGemm& first = parts[0];
  Outline p{};
  p.x_dtype = first.x_dtype, p.w_dtype = first.w_dtype;
  p.w_layout = problem.w_layout, p.blocks = first.blocks, p.fast_accum = problem.fast_accum;
  p.grouped = problem.split || parts.size() > 1, p.cuts_columns = first.split.cut == Cut::columns;
  p.groups = int64_t(parts.size()) * first.split.count;
  p.least_k = INT64_MAX, p.widest_store = 8;
  for (const SplitGemm& gemm : parts) {
    const Split& split = gemm.split;
    const GemmGroup& whole = gemm.whole;
    p.m += whole.m * (split.cut == Cut::rows ? 1 : split.count);
    p.n += whole.n * (split.cut == Cut::columns ? 1 : split.count);
    const int64_t k = split.cut == Cut::depth ? 1 : whole.k;
    p.least_k = std::min(p.least_k, k), p.most_k = std::max(p.most_k, whole.k);
    p.common_k = std::gcd(p.common_k, k);
    p.longest_side = std::max({p.longest_side, whole.m, whole.n, whole.k});
    p.widest_store = std::min(p.widest_store, widest_store(gemm));
  }
  p.m = ceil_div(p.m, p.groups), p.n = ceil_div(p.n, p.groups);
  return p;
}

float stage_inputs(const Queue& queue, const GemmProblem& problem, std::span<SplitGemm> parts,
                   const Form& form) {
  const float factor = factor_for(problem, parts[0], form);
  for (SplitGemm& part : parts) part = with_staged_inputs(queue, problem, part, form);
  return factor;
}

void with_16_bit_results(const Queue& queue, std::span<const SplitGemm> parts, float factor,
                         int64_t alignment, const Launch16& launch) {
  std::vector<StagedResults> results;
  for (const SplitGemm& part : parts) results.emplace_back(queue, part, alignment);
  const auto launch_for = [&](Output output) {
    std::vector<SplitGemm> aimed;
    for (const StagedResults& place : results)
      aimed.push_back(place.gemm(output == Output::f32_low));
    const GemmGroup& first = parts[0].whole;
    launch(aimed, {factor, !!first.x_scale.data, !!first.w_scale.data, !!first.bias, output});
  };
  if (parts[0].y_dtype == Dtype::f32) {
    launch_for(Output::f32_high);
    launch_for(Output::f32_low);
  } else {
    launch_for(parts[0].y_dtype == Dtype::f16 ? Output::f16 : Output::bf16);
  }
  for (const StagedResults& place : results) place.deliver(queue);
}

}  // namespace genai_ops::gpu
