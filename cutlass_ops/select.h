// From a problem to a kernel, and to its slices of K. This is a pure function.
#pragma once

#include <string_view>

#include "cutlass_ops/hopper/instance.h"
#include "cutlass_ops/portable/gemm.h"

namespace genai_ops::cutlass_ops {

// The name under which a caller may choose the best of the kernels of portable/.
inline constexpr const char* kPortable = "portable";

// Code for sm_90a runs on nothing else, not even on later GPUs.
inline constexpr int32_t kHopper = 90, kAda = 89;

// The rows of gpu_ops/architectures.toml. The build generates these.
extern const gpu::Machine sm_80, sm_89, sm_90a;

// The usual device of a compute capability, or the nearest to it.
const gpu::Machine& usual_machine(int32_t capability);

struct Device {
  int32_t capability;
  int32_t units;  // The multiprocessors that the call may use.
};

struct Selection {
  const Instance* instance;  // One of these two is null.
  const PortableRow* portable;
  gpu::InputForm form;
  int64_t slices;
  const char* why_slow;  // Why Hopper has no instance for a problem that deserves one, or null.
};

// The types and the scales decide the family, and gpu_ops/gemm/select.h the row and the slices.
// `split_k` is the caller's wish, or 1 for none.
Selection select(std::span<const Instance> instances, Device device, const gpu::GemmShape& problem,
                 int64_t split_k, std::string_view choice);

// For a mixed-input GEMM with no groups. It has no instance unless one reads W's codes in place.
Selection select_mixed(std::span<const Instance> instances, Device device,
                       const gpu::GemmShape& problem, int64_t block, std::string_view choice);

}  // namespace genai_ops::cutlass_ops
