#pragma once

#include <cstdint>

namespace genai_ops::cutlass_ops {

struct Device {
  int32_t major, minor, multiprocessors;

  // Code for sm_90a runs on nothing else, not even on later GPUs.
  bool is_hopper() const { return major == 9 && minor == 0; }
};

Device device_numbered(int32_t number);

// Throws, with CUDA's last error if there is one, and otherwise with CUTLASS's status.
[[noreturn]] void fail_launch(const char* kernel, const char* status);

}  // namespace genai_ops::cutlass_ops
