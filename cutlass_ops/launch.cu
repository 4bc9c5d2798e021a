#include "cutlass_ops/launch.h"

#include <map>
#include <utility>

#include "gpu_ops/runtime.h"

namespace genai_ops::cutlass_ops {
namespace {

// Lets the kernel have its shared memory, and returns whether the device's code for it was compiled
// with the wait for earlier kernels. A newer GPU may be running older code.
bool prepare(const void* kernel, int32_t device, int shared_bytes) {
  thread_local std::map<std::pair<const void*, int32_t>, bool> prepared;
  if (const auto found = prepared.find({kernel, device}); found != prepared.end()) {
    return found->second;
  }
  cudaFuncAttributes attributes;
  gpu::check(cudaFuncGetAttributes(&attributes, kernel));
  gpu::check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  return prepared[{kernel, device}] = attributes.ptxVersion >= 90;
}

}  // namespace

void launch_function(const gpu::Queue& queue, const Step& step, const void* kernel,
                     const Dimensions& dimensions, const void* argument) {
  if (queue.explains(step)) return;
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{dim3(dimensions.blocks_x, dimensions.blocks_y),
                            dim3(dimensions.threads),
                            size_t(dimensions.shared_bytes),
                            static_cast<cudaStream_t>(queue.stream()),
                            attributes,
                            0};
  if (prepare(kernel, queue.device(), dimensions.shared_bytes)) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (dimensions.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim.x = dimensions.cluster;
    cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
  }
  void* arguments[] = {const_cast<void*>(argument)};
  gpu::check(cudaLaunchKernelExC(&config, kernel, arguments));
}

SplitK split_into(const gpu::Queue& queue, int64_t slices, int64_t steps, int64_t tiles,
                  int64_t results, int warps) {
  const uint32_t each = ceil_div(steps, slices), count = ceil_div(steps, each);
  if (count == 1) return {1, UINT32_MAX, nullptr, nullptr};
  const int64_t sum_bytes = tiles * results * count * sizeof(float);
  uint8_t* const memory = queue.allocate(sum_bytes + tiles * warps * sizeof(uint64_t));
  return {count, each, memory, reinterpret_cast<unsigned long long*>(memory + sum_bytes)};
}

}  // namespace genai_ops::cutlass_ops
