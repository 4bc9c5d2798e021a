// The architecture's e4m3, by its definition. It shares no code with the kernels that it checks.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "gpu_ops/target.h"

namespace genai_ops::sim {

inline constexpr bool kFnuz = gpu::kOwnFp8 == Dtype::e4m3fnuz;
inline constexpr uint8_t kFp8Nan = kFnuz ? 0x80 : 0x7F, kFp8Largest = kFnuz ? 0x7F : 0x7E;

inline const std::array<float, 256> kFp8Values = [] {
  std::array<float, 256> values;
  for (int code = 0; code < 256; ++code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7, bias = kFnuz ? 8 : 7;
    const float magnitude = exponent ? std::ldexp(1 + mantissa / 8.0f, exponent - bias)
                                     : std::ldexp(mantissa / 8.0f, 1 - bias);
    const bool is_nan = (kFnuz ? code : code & 0x7F) == kFp8Nan;
    values[code] = is_nan ? NAN : code & 0x80 ? -magnitude : magnitude;
  }
  return values;
}();

// To nearest even. The hardware does not saturate, so anything past the largest value is NaN here.
inline uint8_t nearest_fp8(float value) {
  const float magnitude = std::fabs(value);
  if (!(magnitude <= kFp8Values[kFp8Largest])) return kFp8Nan;
  int code = std::lower_bound(&kFp8Values[0], &kFp8Values[kFp8Largest], magnitude) - &kFp8Values[0];
  if (code > 0) {
    const float middle = (kFp8Values[code - 1] + kFp8Values[code]) / 2;
    if (magnitude < middle || (magnitude == middle && code % 2)) --code;
  }
  return std::signbit(value) && (code || !kFnuz) ? code | 0x80 : code;
}

}  // namespace genai_ops::sim
