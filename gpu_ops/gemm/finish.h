// What a library's epilogue does with each sum.
#pragma once

#include <cstdint>

namespace genai_ops::gpu {

// Every instance writes 16 bits for each result, so that the result's type does not multiply the
// tables. An fp32 result takes two launches.
enum class Output : int32_t { bf16, f16, f32_low, f32_high };

// y = ((sum * factor) * x_scale) * w_scale + bias
struct Finish {
  float factor;
  bool x_scaled, w_scaled, biased;
  Output output;
};

}  // namespace genai_ops::gpu
