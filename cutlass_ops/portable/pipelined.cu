#include "cutlass_ops/portable/kernel.h"

namespace genai_ops::cutlass_ops {

struct Medium {
  static constexpr Tiling kValue = kMedium;
};

struct Large {
  static constexpr Tiling kValue = kLarge;
};

PortableKernel medium_kernel(const GroupedGemm& gemm) { return kernel_for<Medium>(gemm); }
PortableKernel large_kernel(const GroupedGemm& gemm) { return kernel_for<Large>(gemm); }

}  // namespace genai_ops::cutlass_ops
