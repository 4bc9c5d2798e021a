// One call's place on a GPU. It makes the call's device current for as long as it lives.
#pragma once

#include <algorithm>
#include <new>
#include <string>

#include "core/backend.h"
#include "gpu_ops/target.h"

namespace genai_ops::gpu {

// Throws, with the runtime's reason, if there is no device.
void require_a_device();

// What the tile selector knows of a device. architectures.toml explains the fields.
struct Machine {
  int32_t units, shared_bytes, products, resident;
  double byte_clocks, cache_clocks, memory_clocks, scale_clocks, result_clocks;
  double step_clocks, stall, launch_clocks;
};
// The usual device of the architecture that this library's tiles are for. The build generates it.
Machine usual_machine();

class Queue {
 public:
  explicit Queue(const Launch& launch);
  ~Queue();
  Queue(const Queue&) = delete;

  int32_t device() const { return launch_.device; }
  void* stream() const { return launch_.stream; }
  // On the device. A kernel that clamps a count sets it to 1.
  int32_t* clamp_flag() const;
  const char* choice() const { return launch_.choice; }
  void warn(const std::string& message) const { launch_.warn(launch_.caller, message.c_str()); }

  const Explainer* explainer() const { return launch_.explainer; }
  // Whether the call is only being explained. If so, this has told of the step, which must not run.
  bool explains(const Step& step) const {
    if (explainer()) (*explainer())(step);
    return explainer();
  }
  // With the device's own count of units.
  Machine machine() const {
    Machine machine = usual_machine();
    if (const int32_t count = explainer() ? explainer()->units : device_units())
      machine.units = count;
    return machine;
  }

  // Never null, and not cleared.
  uint8_t* allocate(int64_t bytes) const {
    uint8_t* const memory = launch_.allocate(launch_.caller, std::max<int64_t>(bytes, 1));
    if (!memory) throw std::bad_alloc();
    return memory;
  }
  template <class T>
  T* allocate_array(int64_t count) const {
    return reinterpret_cast<T*>(allocate(count * sizeof(T)));
  }
  void clear(uint8_t* memory, int64_t bytes) const;
  int32_t device_units() const;

 private:
  const Launch& launch_;
  int callers_device_ = 0;
  [[maybe_unused]] void* callers_context_ = nullptr;  // Only CUDA has one.
  bool switched_ = false;
};

void take_clamp_flag(const Queue& queue, const ClampFlagQuery& query);
void describe_device(const Queue& queue, const DeviceQuery& query);

}  // namespace genai_ops::gpu
