// A back end of gpu_ops/ alone.
#include "gpu_ops/backend.h"

namespace {

void no_gemm(const genai_ops::gpu::Queue&, const genai_ops::GemmProblem&) {
  throw std::runtime_error("this back end has no GEMM");
}

}  // namespace

const char* genai_ops::genai_ops_open(int32_t abi, const char*, Backend* backend) {
  return gpu::open<no_gemm>(abi, backend, std::span<const gpu::Candidate>());
}
