// What each generated instance includes. The host's pass leaves out the main loops, which halves
// the time to compile.
#pragma once

#include "cute/layout.hpp"  // The host's code registers the constants that this declares.
#include "cutlass_ops/hopper/instance.h"

#ifdef __CUDA_ARCH__
#include "cutlass_ops/hopper/block.h"
#define GENAI_RUN_BLOCK(...) Block<__VA_ARGS__>::run(work)
#else
#define GENAI_RUN_BLOCK(...)
#endif

// The rest of the arguments are a Family and a Tile.
#define GENAI_HOPPER_KERNEL(name, ...)                                                           \
  __global__ __launch_bounds__(kHopperThreads, 1) void name(const __grid_constant__ Work work) { \
    GENAI_RUN_BLOCK(__VA_ARGS__);                                                                \
  }
