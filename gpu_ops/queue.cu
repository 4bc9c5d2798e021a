#include "gpu_ops/queue.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "gpu_ops/runtime.h"

namespace genai_ops::gpu {

void require_a_device() {
  int count;
  check(GENAI_RUNTIME(GetDeviceCount)(&count));
}

#ifdef __HIP__

constexpr auto kUnitsAttribute = hipDeviceAttributeMultiprocessorCount;

Queue::Queue(const Launch& launch) : launch_(launch) {
  if (explainer()) return;
  check(hipGetDevice(&callers_device_));
  switched_ = callers_device_ != launch.device;
  if (switched_) check(hipSetDevice(launch.device));
}

Queue::~Queue() {
  if (switched_) void(hipSetDevice(callers_device_));
}

static std::string architecture_of(int32_t device) {
  int version;
  check(hipRuntimeGetVersion(&version));
  // An older one cannot load version 6 code objects.
  if (version < 60300000) throw std::runtime_error("the HIP runtime is older than 6.3");
  hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, device));
  return {properties.gcnArchName, std::strcspn(properties.gcnArchName, ":")};
}

#else

namespace {

constexpr auto kUnitsAttribute = cudaDevAttrMultiProcessorCount;

// Linking the driver would keep the library from loading where there is none.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  int (*get_context)(void**) = reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent"));
  int (*set_context)(void*) = reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"));
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace

// A new thread has no context, and cudaGetDevice then answers 0. TMA descriptors need a context,
// and cudaSetDevice makes one, so going back to "device 0" would take memory on a GPU that is not
// in use. The caller's context is put back through the driver instead.
Queue::Queue(const Launch& launch) : launch_(launch) {
  if (explainer()) return;
  if (!driver().get_context || driver().get_context(&callers_context_) != 0) {
    throw std::runtime_error("the CUDA driver cannot tell this thread's context");
  }
  if (callers_context_) check(cudaGetDevice(&callers_device_));
  switched_ = !callers_context_ || callers_device_ != launch.device;
  if (switched_) check(cudaSetDevice(launch.device));
}

Queue::~Queue() {
  if (switched_) driver().set_context(callers_context_);
}

static std::string architecture_of(int32_t device) {
  int major, minor;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  const std::string name = "sm_" + std::to_string(10 * major + minor);
  if (100 * major + 10 * minor >= std::min({__CUDA_ARCH_LIST__})) return name;
  throw std::runtime_error("the GPU is an " + name + ", which is older than all of the kernels");
}

#endif

int32_t Queue::device_units() const {
  int count;
  check(GENAI_RUNTIME(DeviceGetAttribute)(&count, kUnitsAttribute, device()));
  return count;
}

void describe_device(const Queue& queue, const DeviceQuery& query) {
  auto& [architecture, units] = *query.answer;
  std::snprintf(architecture, sizeof(architecture), "%s", architecture_of(queue.device()).c_str());
  units = queue.device_units();
}

void Queue::clear(uint8_t* memory, int64_t bytes) const {
  if (explains("memset")) return;
  check(GENAI_RUNTIME(MemsetAsync)(memory, 0, bytes, static_cast<Stream>(stream())));
}

}  // namespace genai_ops::gpu
