// Programmatic dependent launch, which NVIDIA has since Hopper: a kernel sets itself up while the
// one before it on the stream still runs. On other GPUs these do nothing.
#pragma once

#include "gpu_ops/platform.h"

namespace genai_ops::gpu {

// A kernel from cutlass_ops/launch.h calls this before it touches any global memory.
GENAI_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel still waits for all of this one's results.
GENAI_DEVICE void let_the_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace genai_ops::gpu
