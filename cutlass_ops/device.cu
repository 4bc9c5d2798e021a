#include "cutlass_ops/device.h"

#include "gpu_ops/platform.h"

namespace genai_ops::cutlass_ops {

Device device_numbered(int32_t number) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    gpu::check(cudaDeviceGetAttribute(&value, which, number));
    return value;
  };
  return {attribute(cudaDevAttrComputeCapabilityMajor),
          attribute(cudaDevAttrComputeCapabilityMinor), attribute(cudaDevAttrMultiProcessorCount)};
}

}  // namespace genai_ops::cutlass_ops
