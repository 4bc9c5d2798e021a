// The kernel of every instance. Only the device's pass reads CK, which saves time to compile.
#pragma once

#include "ck_ops/instance.h"
#include "ck_ops/task.h"

namespace genai_ops::ck_ops {

// Each family's header defines it, for the row of the unit that includes that header.
template <int kSteps>
GENAI_DEVICE void run_tile(const Work& work);

// Two waves on a SIMD hide each other's waits, where there are the registers and the LDS for them.
constexpr int waves_per_eu(Family family, const Tile& tile) {
  const int size =
      family == Family::f32                                                               ? 4
      : family == Family::bf16 || family == Family::weight_only || family == Family::int4 ? 2
                                                                                          : 1;
  const int lds = (tile.m + (family == Family::preshuffled ? tile.m : tile.n)) * tile.k * size;
  const bool has_lds = (GENAI_OPS_SHARED_KIB << 10) / lds * tile.threads() >= 2 * 4 * gpu::kWave;
  return has_lds && tile.m * tile.n <= 80 * tile.threads() ? 2 : 1;
}

template <Family kItsFamily, Tile kItsTile, int kSteps>
GENAI_KERNEL(kItsTile.threads(), waves_per_eu(kItsFamily, kItsTile))
void gemm_kernel([[maybe_unused]] Work work) {
#ifdef __HIP_DEVICE_COMPILE__
  run_tile<kSteps>(work);
#endif
}

// select.cpp sees to it that every block's slice of K suits the same kernel.
template <Family kItsFamily, Tile kItsTile, int kSteps = kMostKernelSteps>
void launch(const Work& work, void* stream) {
  if constexpr (kSteps == 0) {
    throw std::logic_error("no kernel takes this K, which is a fault in ck_ops/select.cpp");
  } else {
    if constexpr (kernel_steps(kItsFamily, kItsTile, kSteps) == kSteps) {
      if (kernel_steps(kItsFamily, kItsTile, steps_over(kItsFamily, kItsTile, work.slice_k)) ==
          kSteps) {
        return launch_blocks(gemm_kernel<kItsFamily, kItsTile, kSteps>, work, work.blocks(),
                             kItsTile.threads(), stream);
      }
    }
    launch<kItsFamily, kItsTile, kSteps - 1>(work, stream);
  }
}

}  // namespace genai_ops::ck_ops
