#include "gpu_ops/platform.h"

namespace genai_ops::gpu {

void require_a_device() {
  int count;
  check(GENAI_RUNTIME(GetDeviceCount)(&count));
}

Queue::Queue(const Launch& launch) : launch_(launch) {
  check(GENAI_RUNTIME(GetDevice)(&callers_device_));
  if (callers_device_ != launch.device) check(GENAI_RUNTIME(SetDevice)(launch.device));
}

Queue::~Queue() {
  if (callers_device_ != launch_.device) void(GENAI_RUNTIME(SetDevice)(callers_device_));
}

void Queue::clear(uint8_t* memory, int64_t bytes) const {
  check(GENAI_RUNTIME(MemsetAsync)(memory, 0, bytes, static_cast<Stream>(stream())));
}

}  // namespace genai_ops::gpu
