// The C interface of the CPU back end.
#include "core/entry.h"
#include "cpu_ops/isa/detect.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops {
namespace {

template <auto kSolve, class Problem>
const char* entry(const Launch* launch, const Problem* problem) {
  return error_of([&] {
    kSolve(*static_cast<const cpu::Kernels*>(launch->target), *problem, launch->threads);
  });
}

}  // namespace

const char* genai_ops_open(int32_t abi, const char* limit, Backend* backend) {
  return error_of([&] {
    require_abi(abi);
    const cpu::InstructionSet& set = cpu::best_instruction_set(limit);
    *backend = {.target = &set.kernels,
                .target_name = set.name,
                .variant = set.variant,
                .threaded = cpu::kThreaded,
                .fp8 = Dtype::e4m3fn,
                .choices = "",
                .gemm = entry<cpu::gemm>,
                .quantize = entry<cpu::quantize>,
                .dequantize = entry<cpu::dequantize>,
                .silu_mul = entry<cpu::silu_mul>};
  });
}

}  // namespace genai_ops
