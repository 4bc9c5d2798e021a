// A grouped kernel reads `GroupedGemmTileLoopKernelArguments`, as before January 2025.
#include "ck_ops/probes/tile.h"
// This one needs the above.
#include "ck/tensor_operation/gpu/device/device_grouped_gemm_tile_loop.hpp"

using Entry = device::GroupedGemmTileLoopKernelArguments<3>;
