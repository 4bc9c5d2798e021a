#pragma once

#include "gpu_ops/elements.h"

namespace genai_ops::gpu {

// x / (1 + e^-x), by the very fp32 operations of genai_ops.reference, so that the bits agree.
// cpu_ops/isa/common/silu_kernel.h explains the constants.
GENAI_DEVICE float silu(float x) {
  constexpr float kRounder = 0x1.8p23f + 127;
  const float t = fminf(fmaxf(-x, -30.0f), 89.0f);
  const float rounded = t * 1.44269504f + kRounder, n = rounded - kRounder;
  const float r = t - n * 0.693359375f - n * -2.12194440e-4f, r2 = r * r;
  const float low = r * float(1.0 / 6) + 0.5f;
  const float high = r2 * float(1.0 / 720) + (r * float(1.0 / 120) + float(1.0 / 24));
  return x / (((high * r2 + low) * r2 + r + 1.0f) * float_of(bits_of(rounded) << 23) + 1.0f);
}

}  // namespace genai_ops::gpu
