// The scale of a row, shared by the quantizers and by the GEMM that quantizes its own input.
#pragma once

#include <limits>

#include "core/dtype.h"

namespace genai_ops::cpu {

inline constexpr float kNoCap = std::numeric_limits<float>::infinity();

// A NaN `amax` fails both comparisons, and so gives a NaN scale.
inline float row_scale(float amax, float floor, float cap, Dtype fp8) {
  if (amax > cap) amax = cap;
  if (amax < floor) amax = floor;
  return amax / fp8_format(fp8).largest;
}

}  // namespace genai_ops::cpu
