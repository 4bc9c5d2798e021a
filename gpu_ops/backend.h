// The C interface of a GPU back end, which supplies only its GEMM.
#pragma once

#include "core/entry.h"
#include "gpu_ops/bucketize/bucketize.h"
#include "gpu_ops/quantize/candidates.h"
#include "gpu_ops/quantize/ops.h"
#include "gpu_ops/tbe/tbe.h"

namespace genai_ops::gpu {

template <auto kSolve, class Problem>
const char* entry(const Launch* launch, const Problem* problem) {
  return error_of([&] { kSolve(Queue(*launch), *problem); });
}

// `gemm_kernels` each have a name. `other_kernel` is one more.
template <auto kGemm, class Kernels>
const char* open(int32_t abi, Backend* backend, const Kernels& gemm_kernels,
                 const char* other_kernel = "") {
  return error_of([&] {
    require_abi(abi);
    require_a_device();
    static const std::string choices = [&] {
      std::string names;
      for (const auto& kernel : gemm_kernels) names += kernel.name + std::string(" ");
      for (const auto& kernel : candidates()) names += kernel.name + std::string(" ");
      for (const auto& kernel : kUnrolls) names += kernel.name + std::string(" ");
      return names + other_kernel;
    }();
    *backend = {.target = nullptr,
                .target_name = kArchitecture,
                .variant = kArchitecture,
                .threaded = true,
                .fp8 = kOwnFp8,
                .choices = choices.c_str(),
                .gemm = entry<kGemm>,
                .quantize = entry<quantize>,
                .dequantize = entry<dequantize>,
                .silu_mul = entry<silu_mul>,
                .tbe = entry<tbe>,
                .bucketize = entry<bucketize>,
                .bucketized_permute = entry<bucketized_permute>,
                .take_clamp_flag = entry<take_clamp_flag>};
  });
}

}  // namespace genai_ops::gpu
