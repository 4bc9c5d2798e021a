// The C interface of a back end: a shared library that knows nothing of torch or Python.
#pragma once

#include <cstdint>

#include "core/problems.h"

namespace genai_ops {

// Raise this with any change to this file or to the descriptors.
inline constexpr int32_t kBackendAbi = 1;

// Where a call runs.
struct Launch {
  const void* target;  // Backend::target.
  int32_t threads;     // How many host threads the call may use.
};

// Entry points never throw. They return null, or a message that lives until the thread's next call.
template <class Problem>
using Entry = const char* (*)(const Launch*, const Problem*);

struct Backend {
  const void* target;       // The back end's own state for the instruction set or architecture.
  const char* target_name;  // Such as "avx512".
  const char* variant;      // Such as "avx512-vnni", or the same name where there is only one.
  int32_t threaded;         // Zero if the library was built without a thread pool.
  Entry<GemmProblem> gemm;
  Entry<QuantizeProblem> quantize;
  Entry<DequantizeProblem> dequantize;
  Entry<SiluMulProblem> silu_mul;
};

// The one exported symbol. It fills `backend` for the best usable target up to `limit`, where ""
// sets no limit, and returns null or the reason why it cannot.
extern "C" __attribute__((visibility("default"))) const char* genai_ops_open(int32_t abi,
                                                                             const char* limit,
                                                                             Backend* backend);

}  // namespace genai_ops
