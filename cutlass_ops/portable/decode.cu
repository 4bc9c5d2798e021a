#include "cutlass_ops/portable/kernel.h"

namespace genai_ops::cutlass_ops {

struct Decoding {
  static constexpr Tiling kValue = kDecoding;
};

PortableKernel decoding_kernel(const GroupedGemm& gemm) { return kernel_for<Decoding>(gemm); }

}  // namespace genai_ops::cutlass_ops
