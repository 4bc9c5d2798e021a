// The C interface of a GPU back end, which supplies only its GEMMs.
#pragma once

#include <vector>

#include "core/entry.h"
#include "gpu_ops/gemm/copies.h"
#include "gpu_ops/mixed/lowering.h"
#include "gpu_ops/moe/moe.h"
#include "gpu_ops/ops.h"
#include "gpu_ops/quantize/candidates.h"
#include "gpu_ops/tbe/tbe.h"

namespace genai_ops::gpu {

template <auto kSolve, class Problem>
const char* entry(const Launch* launch, const Problem* problem) {
  return error_of([&] { kSolve(Queue(*launch), *problem); });
}

template <PlanOnTiles kPlanExperts>
void moe_with(const Queue& queue, const MoeProblem& problem) {
  moe(queue, problem, kPlanExperts);
}

inline const WeightLayout& layout_for(const WeightUse& use) {
  const bool halves = use.element == Dtype::e4m3fn && kOwnFp8 == Dtype::e4m3fnuz && !use.is_mixed;
  return halves ? kHalvedRows : kPaddedRows;
}

// `gemm_kernels` are the GEMM's choices.
template <auto kGemm, PlanOnTiles kPlanExperts>
const char* open(int32_t abi, Backend* backend, bool only_explains,
                 const std::vector<std::string>& gemm_kernels,
                 decltype(Backend::layout_for) layout = layout_for) {
  return error_of([&] {
    require_abi(abi);
    if (!only_explains) require_a_device();
    static const std::string choices = [&] {
      std::string names;
      for (const char* name : {kMixedSkinny, kMixedWiden, kMoeShort, kMoeTall, kMoeChunks})
        names += name + std::string(" ");
      for (const std::string& name : gemm_kernels) names += name + " ";
      for (const auto& kernel : candidates()) names += kernel.name + std::string(" ");
      for (const auto& kernel : kUnrolls) names += kernel.name + std::string(" ");
      return names;
    }();
    static const std::string gemm_set = kArchitecture + std::string(" tiles");
    *backend = {.target = nullptr,
                .target_name = kArchitecture,
                .variant = kArchitecture,
                .variants = kArchitecture,
                .kernels = {gemm_set.c_str(), kArchitecture, kArchitecture, kArchitecture},
                .threaded = true,
                .fp8 = kOwnFp8,
                .choices = choices.c_str(),
                .layout_for = layout,
                .fuses = [](const Prologue&) { return false; },
                .copy = entry<copy>,
                .pack = entry<pack>,
                .gemm = entry<kGemm>,
                .moe = entry<moe_with<kPlanExperts>>,
                .quantize = entry<quantize>,
                .microscale = entry<microscale>,
                .quantize_int4 = entry<quantize_int4>,
                .dequantize = entry<dequantize>,
                .silu_mul = entry<silu_mul>,
                .tbe = entry<tbe>,
                .bucketize = entry<bucketize>,
                .bucketized_permute = entry<bucketized_permute>,
                .top_k_sort = entry<top_k_sort>,
                .gather = entry<gather>,
                .scatter_add = entry<scatter_add>,
                .take_clamp_flag = entry<take_clamp_flag>,
                .describe_device = entry<describe_device>,
                .download = entry<download>};
  });
}

}  // namespace genai_ops::gpu
