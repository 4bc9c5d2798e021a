// Stands in for the HIP runtime. Device memory is the host's, and a launch ends before it returns.
#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "gpu_ops/target.h"
#include "gpu_sim/launches.h"
#include "gpu_sim/machine.h"

namespace genai_ops::sim {
namespace {

constexpr int kDevices = 3;

// Libraries fill these as they load, in no set order.
auto& kernels_by_name() {
  static std::map<std::string, const Kernel*> kernels;
  return kernels;
}
auto& names_by_stub() {
  static std::map<const void*, const char*> names;
  return names;
}

// Each device's copy of a __device__ variable. Kernels reach these only through a pointer.
auto& variables() {
  static std::map<const void*, std::array<std::vector<uint8_t>, kDevices>> copies;
  return copies;
}

thread_local hipError_t last_error;
thread_local std::string reason;
thread_local struct {
  dim3 grid, block;
  size_t lds;
  hipStream_t stream;
} pushed;

hipError_t refuse(const std::string& why) {
  reason = "in the simulator, " + why;
  return last_error = hipErrorLaunchFailure;
}

}  // namespace
}  // namespace genai_ops::sim

using namespace genai_ops;
using namespace genai_ops::sim;

extern "C" {

void sim_add_kernel(const Kernel* kernel) { kernels_by_name()[kernel->name] = kernel; }

// What the compiler's host code calls.
void** __hipRegisterFatBinary(const void*) {
  static void* handle;
  return &handle;
}
void __hipUnregisterFatBinary(void**) {}
void __hipRegisterFunction(void**, const void* stub, char*, const char* name, unsigned, void*,
                           void*, void*, void*, int*) {
  names_by_stub()[stub] = name;
}
void __hipRegisterVar(void**, void* symbol, char*, char*, int, size_t bytes, int, int) {
  variables()[symbol].fill(std::vector<uint8_t>(bytes));
}
hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t lds, hipStream_t stream) {
  pushed = {grid, block, lds, stream};
  return hipSuccess;
}
hipError_t __hipPopCallConfiguration(dim3* grid, dim3* block, size_t* lds, hipStream_t* stream) {
  *grid = pushed.grid, *block = pushed.block, *lds = pushed.lds, *stream = pushed.stream;
  return hipSuccess;
}

hipError_t hipLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t lds,
                           hipStream_t stream) {
  const std::lock_guard lock(one_launch);
  const char* const name = names_by_stub()[stub];
  const Kernel* const kernel = name ? kernels_by_name()[name] : nullptr;
  if (!kernel) return refuse("the kernel is unknown");
  if (lds) return refuse("dynamic LDS has no model");
  if (!record(kernel->unit, stream, int64_t{grid.x} * grid.y * grid.z)) return hipSuccess;
  const std::string problem =
      run(*kernel, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, arguments);
  return problem.empty() ? hipSuccess : refuse(problem + ", in " + kernel->unit);
}

hipError_t hipMemsetAsync(void* memory, int value, size_t bytes, hipStream_t stream) {
  const std::lock_guard lock(one_launch);
  record("memset", stream, 0);
  std::memset(memory, value, bytes);
  return hipSuccess;
}

hipError_t hipGetSymbolAddress(void** address, const void* symbol) {
  const auto found = variables().find(symbol);
  if (found == variables().end()) return refuse("the variable is unknown");
  return *address = found->second[current_device].data(), hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t) {
  const auto is_source = [&](const auto& each) {
    return each.second[current_device].data() == from;
  };
  if (kind != hipMemcpyDeviceToHost || std::ranges::none_of(variables(), is_source)) {
    return refuse("a copy to or from the host would break a captured graph");
  }
  std::memcpy(to, from, bytes);
  return hipSuccess;
}
// Only for a caller that means to wait.
hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind) {
  return std::memcpy(to, from, bytes), hipSuccess;
}
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
const char* hipGetErrorString(hipError_t) { return reason.c_str(); }

hipError_t hipRuntimeGetVersion(int* version) { return *version = 60300000, hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return *count = kDevices, hipSuccess; }
hipError_t hipGetDevice(int* device) { return *device = current_device, hipSuccess; }
hipError_t hipSetDevice(int device) {
  if (device < 0 || device >= kDevices) return refuse("there is no such device");
  return current_device = device, hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  *properties = {};
  std::strcat(std::strcpy(properties->gcnArchName, gpu::kArchitecture), ":sramecc+:xnack-");
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  // With no count, tiles are selected as for the architecture's usual device.
  if (attribute == hipDeviceAttributeMultiprocessorCount) return *value = 0, hipSuccess;
  if (attribute != hipDeviceAttributeWarpSize) return refuse("that attribute has no model");
  return *value = gpu::kWave, hipSuccess;
}

}  // extern "C"
