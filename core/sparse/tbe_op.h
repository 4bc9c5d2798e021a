// A table-batched lookup, wherever its tables lie.
#pragma once

#include "core/call.h"

namespace genai_ops {

inline constexpr int64_t kWidestRow = 1 << 24;
inline constexpr int64_t kMostExponentBits = 7, kMostExponentBias = 119;

struct TbeArguments {
  Handle indices, offsets, per_sample_weights;
  int64_t pooling, bounds;
  Dtype output_dtype;
  int64_t exponent_bits, exponent_bias;
  std::function<std::string(int64_t feature)> table_name;
};

// `fault_count` is one int64, which gets the number of indices and offsets that were out of range.
Tensor look_up(Call& call, std::vector<TbeFeature> features, Handle fault_count,
               const TbeArguments& given);

}  // namespace genai_ops
