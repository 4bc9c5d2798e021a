// cp.async, which takes bytes from global to shared memory without passing through registers.
#pragma once

#include "gpu_ops/platform.h"

namespace genai_ops::cutlass_ops {

GENAI_DEVICE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Copies 4 or 16 bytes. Unless `exists`, it reads nothing and gives zeros.
template <int kBytes>
GENAI_DEVICE void copy_async(uint32_t to, const void* from, bool exists = true) {
  const uint32_t read = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(read));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(read));
  }
}

GENAI_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Until all but this thread's latest groups have arrived.
template <int kLatest>
GENAI_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
}

}  // namespace genai_ops::cutlass_ops
