// Stands in for CUDA's runtime. Device memory is the host's, and a launch ends before it returns.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <utility>

#include "gpu_sim/launches.h"
#include "gpu_sim/ptx/machine.h"

namespace genai_ops::sim::ptx {
namespace {

struct Gpu {
  int capability, multiprocessors, shared_kib;
};

// An H100, an A100, a B200, an L40S, the smallest share of an H100 that MIG gives, and a T4.
constexpr Gpu kGpus[] = {{90, 132, 227}, {80, 108, 163}, {100, 148, 227},
                         {89, 142, 99},  {90, 16, 227},  {75, 40, 64}};
constexpr int kDevices = std::size(kGpus);

// A kernel on one device.
struct Function {
  const Source* source = nullptr;
  const Program* program = nullptr;
  int most_dynamic_bytes = 48 << 10;
};

// Libraries fill these as they load, in no set order.
auto& names_by_stub() {
  static std::map<const void*, std::string_view> names;
  return names;
}
// Each device's copy of a __device__ variable. Kernels reach these only through a pointer.
auto& variables() {
  static std::map<const void*, std::array<std::vector<uint8_t>, kDevices>> copies;
  return copies;
}

thread_local bool runs_backwards;
thread_local cudaError_t last_error;
thread_local std::string reason;
thread_local cudaLaunchConfig_t pushed;

// As the driver does, this takes the newest code that the device can run.
Function& function_of(const void* stub) {
  static std::map<std::pair<const void*, int>, Function> functions;
  static std::map<const Source*, Program> programs;
  Function& function = functions[{stub, current_device}];
  if (function.program) return function;
  const int own = kGpus[current_device].capability;
  const std::string_view name = names_by_stub()[stub];
  for (const Source& source : sources()) {
    const bool runs = source.is_specific ? source.capability == own : source.capability <= own;
    const bool is_newer = !function.source || source.capability > function.source->capability;
    if (runs && is_newer && source.name == name) function.source = &source;
  }
  if (!function.source) throw Failure("the device has no code for the kernel");
  if (!programs.count(function.source)) programs[function.source] = decode(*function.source);
  return function.program = &programs[function.source], function;
}

template <class Body>
cudaError_t status_of(const Body& body) {
  const std::lock_guard lock(one_launch);
  try {
    return body(), cudaSuccess;
  } catch (const std::exception& failure) {
    reason = std::string("in the simulator, ") + failure.what();
    return last_error = cudaErrorLaunchFailure;
  }
}

void launch(const cudaLaunchConfig_t& config, const void* stub, void** arguments) {
  const Function& function = function_of(stub);
  const Program& program = *function.program;
  alignas(128) static uint8_t parameters[4096];
  if (program.parameter_bytes > sizeof(parameters)) throw Failure("the parameters are too large");
  const auto size_of = [](auto size) { return Size{size.x, size.y, size.z}; };
  Launch launch{program,
                size_of(config.gridDim),
                size_of(config.blockDim),
                {1, 1, 1},
                uint32_t(config.dynamicSmemBytes),
                {parameters, program.parameter_bytes},
                false,
                runs_backwards};
  for (const cudaLaunchAttribute& each : std::span(config.attrs, config.numAttrs)) {
    if (kGpus[current_device].capability < 90) throw Failure("the device has no launch attributes");
    if (each.id == cudaLaunchAttributeClusterDimension) {
      launch.cluster = size_of(each.val.clusterDim);
    } else if (each.id == cudaLaunchAttributeProgrammaticStreamSerialization) {
      launch.may_start_early = each.val.programmaticStreamSerializationAllowed;
    } else {
      throw Failure("a launch attribute has no model");
    }
  }
  const auto [x, y, z] = launch.grid;
  const uint32_t threads = launch.block[0] * launch.block[1] * launch.block[2];
  if (!x || !y || !z || x > INT32_MAX || std::max(y, z) > 65535 || x % launch.cluster[0] ||
      y % launch.cluster[1] || z % launch.cluster[2]) {
    throw Failure("the grid is empty, too large, or not made of whole clusters");
  }
  if (!threads || threads > program.most_threads)
    throw Failure("the block cannot have that many threads");
  if (int64_t(config.dynamicSmemBytes) > function.most_dynamic_bytes) {
    throw Failure("the kernel has not been allowed that much shared memory");
  }
  const std::string unit(function.source->unit);
  if (!record(unit, config.stream, int64_t{x} * y * z)) return;
  for (const auto [offset, bytes] : program.parameters)
    std::memcpy(parameters + offset, *arguments++, bytes);
  try {
    run(launch);
  } catch (const Failure& failure) {
    throw Failure(failure.what() + (", in " + unit));
  }
}

}  // namespace
}  // namespace genai_ops::sim::ptx

using namespace genai_ops::sim;
using namespace genai_ops::sim::ptx;

extern "C" {

// Lets a test see that no result depends on the order of the blocks.
__attribute__((visibility("default"))) void genai_ops_sim_run_backwards(bool backwards) {
  runs_backwards = backwards;
}

// What the compiler's host code calls.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return true; }
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name, int, void*, void*,
                            void*, void*, int*) {
  names_by_stub()[stub] = name;
}
void __cudaRegisterVar(void**, void* symbol, char*, const char*, int, size_t bytes, int, int) {
  variables()[symbol].fill(std::vector<uint8_t>(bytes));
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t bytes, cudaStream_t stream) {
  return pushed = {grid, block, bytes, stream, nullptr, 0}, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes,
                                       cudaStream_t* stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim;
  return *bytes = pushed.dynamicSmemBytes, *stream = pushed.stream, cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  return *kernel = stub, cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                               size_t bytes, cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, bytes, stream);
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t bytes, cudaStream_t stream) {
  return status_of([&] { launch({grid, block, bytes, stream, nullptr, 0}, stub, arguments); });
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  return status_of([&] { launch(*config, stub, arguments); });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  return status_of(
      [&] { *attributes = {}, attributes->ptxVersion = function_of(stub).source->capability; });
}
cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return status_of([&] {
    if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) return;
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
      throw Failure("that attribute has no model");
    Function& function = function_of(stub);
    if (value + int(function.program->static_shared_bytes) > kGpus[current_device].shared_kib
                                                                 << 10) {
      throw Failure("the device has too little shared memory");
    }
    function.most_dynamic_bytes = value;
  });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return status_of([&] { record("memset", stream, 0), std::memset(memory, value, bytes); });
}

cudaError_t cudaGetSymbolAddress(void** address, const void* symbol) {
  return status_of([&] { *address = variables().at(symbol)[current_device].data(); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  const auto is_source = [&](const auto& each) {
    return each.second[current_device].data() == from;
  };
  return status_of([&] {
    if (kind != cudaMemcpyDeviceToHost || std::ranges::none_of(variables(), is_source)) {
      throw Failure("a copy to or from the host would break a captured graph");
    }
    std::memcpy(to, from, bytes);
  });
}
// Only for a caller that means to wait.
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t) { return reason.c_str(); }

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = kDevices, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  return status_of([&] {
    if (device < 0 || device >= kDevices) throw Failure("there is no such device");
    current_device = device;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const Gpu& gpu = kGpus[device];
  if (attribute == cudaDevAttrMultiProcessorCount) return *value = gpu.multiprocessors, cudaSuccess;
  if (attribute == cudaDevAttrComputeCapabilityMajor)
    return *value = gpu.capability / 10, cudaSuccess;
  if (attribute == cudaDevAttrComputeCapabilityMinor)
    return *value = gpu.capability % 10, cudaSuccess;
  return status_of([] { throw Failure("that attribute has no model"); });
}

}  // extern "C"
