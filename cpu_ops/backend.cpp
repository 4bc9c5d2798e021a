// The C interface of the CPU back end.
#include "core/entry.h"
#include "cpu_ops/gemm/select.h"
#include "cpu_ops/isa/detect.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops {
namespace {

template <auto kSolve, class Problem>
const char* entry(const Launch* launch, const Problem* problem) {
  return error_of([&] {
    const cpu::Kernels& kernels = *static_cast<const cpu::Kernels*>(launch->target);
    if constexpr (requires { kSolve(kernels, *problem, *launch); }) {
      kSolve(kernels, *problem, *launch);
    } else {
      kSolve(kernels, *problem, launch->threads);
    }
  });
}

}  // namespace

const char* genai_ops_open(int32_t abi, const char* limit, Backend* backend) {
  return error_of([&] {
    require_abi(abi);
    const cpu::InstructionSet& set = cpu::best_instruction_set(limit);
    static const std::string choices =
        cpu::kBlockingChoices + (" " + std::string(cpu::kTbeChoices));
    *backend = {.target = &set.kernels,
                .target_name = set.name,
                .variant = set.variant,
                .threaded = cpu::kThreaded,
                .fp8 = Dtype::e4m3fn,
                .choices = choices.c_str(),
                .gemm = entry<cpu::gemm>,
                .quantize = entry<cpu::quantize>,
                .dequantize = entry<cpu::dequantize>,
                .silu_mul = entry<cpu::silu_mul>,
                .tbe = entry<cpu::tbe>,
                .bucketize = entry<cpu::bucketize>,
                .bucketized_permute = entry<cpu::bucketized_permute>};
  });
}

}  // namespace genai_ops
