// The block-scaled schedules' names end in `FP8BlockScaledAccum`, and none in `FP8Blockwise`.
#include "cutlass/gemm/dispatch_policy.hpp"

namespace cutlass::gemm {
using Old = KernelTmaWarpSpecializedCooperativeFP8BlockScaledAccum;
struct KernelTmaWarpSpecializedCooperativeFP8Blockwise {};  // An error, if it exists.
}  // namespace cutlass::gemm
