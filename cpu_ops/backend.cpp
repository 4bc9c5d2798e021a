// The C interface of the CPU back end.
#include "core/backend.h"

#include <new>
#include <stdexcept>
#include <string>

#include "cpu_ops/isa/detect.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops {
namespace {

template <class Body>
const char* error_of(const Body& body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory for scratch space";
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

template <auto kSolve, class Problem>
const char* entry(const Launch* launch, const Problem* problem) {
  return error_of([&] {
    kSolve(*static_cast<const cpu::Kernels*>(launch->target), *problem, launch->threads);
  });
}

}  // namespace

const char* genai_ops_open(int32_t abi, const char* limit, Backend* backend) {
  if (abi != kBackendAbi) return "the library is from another build of genai_ops; reinstall";
  return error_of([&] {
    const cpu::InstructionSet& set = cpu::best_instruction_set(limit);
    *backend = {.target = &set.kernels,
                .target_name = set.name,
                .variant = set.variant,
                .threaded = cpu::kThreaded,
                .gemm = entry<cpu::gemm>,
                .quantize = entry<cpu::quantize>,
                .dequantize = entry<cpu::dequantize>,
                .silu_mul = entry<cpu::silu_mul>};
  });
}

}  // namespace genai_ops
