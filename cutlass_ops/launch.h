// Launches the GEMM kernels, which may start before the kernel ahead of them has ended.
#pragma once

#include "cutlass_ops/tiling.h"
#include "gpu_ops/queue.h"

namespace genai_ops::cutlass_ops {

struct Dimensions {
  int64_t blocks_x, blocks_y;
  int threads, shared_bytes, cluster = 1;
};

void launch_function(const gpu::Queue& queue, const Step& step, const void* kernel,
                     const Dimensions& dimensions, const void* argument);

// The kernel must call gpu::wait_for_earlier_kernels.
template <class Argument>
void launch(const gpu::Queue& queue, const Step& step, void (*kernel)(Argument),
            const Dimensions& dimensions, const Argument& argument) {
  launch_function(queue, step, reinterpret_cast<const void*>(kernel), dimensions, &argument);
}

// `steps` of K in about so many slices, with room for the sums of `tiles` of `results` each.
SplitK split_into(const gpu::Queue& queue, int64_t slices, int64_t steps, int64_t tiles,
                  int64_t results, int warps);

}  // namespace genai_ops::cutlass_ops
