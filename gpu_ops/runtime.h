// The host's side of HIP or CUDA, under one spelling.
#pragma once

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GENAI_RUNTIME(name) hip##name
#else
#include <cuda_runtime.h>
#define GENAI_RUNTIME(name) cuda##name
#endif

#include <stdexcept>
#include <string>

namespace genai_ops::gpu {

using Stream = GENAI_RUNTIME(Stream_t);

inline void check(GENAI_RUNTIME(Error_t) status) {
  if (status == GENAI_RUNTIME(Success)) return;
  // Otherwise the next launch would be blamed for it.
  static_cast<void>(GENAI_RUNTIME(GetLastError)());
  throw std::runtime_error(std::string("the GPU runtime says: ") +
                           GENAI_RUNTIME(GetErrorString)(status));
}

}  // namespace genai_ops::gpu
