// A back end of gpu_ops/ alone, as on an NVIDIA GPU without Hopper's instructions.
#include "gpu_ops/backend.h"
#include "gpu_ops/gemm/portable.h"

namespace genai_ops::gpu {
namespace {

void gemm(const Queue& queue, const GemmProblem& problem) {
  std::vector<GroupedGemm> parts = parts_of(queue, problem);
  if (!parts.empty()) portable_gemm(queue, problem, parts, problem.parallelism);
}

}  // namespace
}  // namespace genai_ops::gpu

const char* genai_ops::genai_ops_open(int32_t abi, const char*, Backend* backend,
                                      bool only_explains) {
  return gpu::open<gpu::gemm>(abi, backend, only_explains, {});
}
