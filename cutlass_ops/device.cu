#include "cutlass_ops/device.h"

#include <cuda.h>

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

void fail_launch(const char* kernel, const char* status) {
  const cudaError_t error = cudaGetLastError();
  throw std::runtime_error(std::string("CUTLASS could not launch ") + kernel + ": " +
                           (error == cudaSuccess ? status : cudaGetErrorString(error)));
}

}  // namespace genai_ops::cutlass_ops

// CUTLASS 4.3.5 calls this by name. Linking the driver for it would keep the library from
// loading where there is none.
CUresult cuDriverGetVersion(int* version) {
  return cudaDriverGetVersion(version) == cudaSuccess ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
