#pragma once

#include "cpu_ops/isa/common/vectors.h"

namespace genai_ops::cpu {
namespace {

// torch.set_flush_denormal makes the CPU read subnormals as zero. This undoes that for a while.
class KeepingSubnormals {
#ifdef __x86_64__
 public:
  GENAI_INLINE KeepingSubnormals() {
    asm volatile("stmxcsr %0" : "=m"(control_));
    if (control_ & kReadAsZero) set(control_ & ~kReadAsZero);
  }
  GENAI_INLINE ~KeepingSubnormals() {
    if (control_ & kReadAsZero) set(control_);
  }

 private:
  static constexpr uint32_t kReadAsZero = 0x40;
  GENAI_INLINE static void set(uint32_t control) {
    asm volatile("ldmxcsr %0" : : "m"(control) : "memory");
  }
  uint32_t control_;
#endif
};

}  // namespace
}  // namespace genai_ops::cpu
