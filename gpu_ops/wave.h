// What the lanes of a wave work out together. The whole wave must call each function.
#pragma once

#include "core/groups.h"
#include "gpu_ops/platform.h"

namespace genai_ops::gpu {

// Over each run of `lanes`, a power of two.
template <class T, class Combine>
GENAI_DEVICE T reduce_lanes(T value, int lanes, Combine combine) {
  for (int mask = 1; mask < lanes; mask *= 2) value = combine(value, from_lane_xor(value, mask));
  return value;
}

GENAI_DEVICE uint32_t largest_in_lanes(uint32_t value, int lanes) {
  return reduce_lanes(value, lanes, [](uint32_t a, uint32_t b) { return a > b ? a : b; });
}

// A count from 0 to `most`. Any one lane may call this.
GENAI_DEVICE int64_t checked_count(const Counts& counts, int64_t index, int64_t most,
                                   int32_t* clamp_flag) {
  const int64_t count = counts.clamped(index, 0, most);
  if (clamp_flag && count != counts[index]) *clamp_flag = 1;
  return count;
}

// Clamping one group after another comes to the same as this, which any order can work out.
constexpr long long end_of_both(long long a, long long b, bool cumulative, int64_t total) {
  return cumulative ? (a > b ? a : b) : (b < total - a ? a + b : total);
}

// Where group `index` starts, if each follows the one before.
GENAI_DEVICE int64_t start_of(const Counts& sizes, bool cumulative, int64_t index, int64_t total) {
  const auto combine = [=](long long a, long long b) {
    return end_of_both(a, b, cumulative, total);
  };
  long long start = 0;
  for (int64_t i = threadIdx.x % kWave; i < index; i += kWave) {
    start = combine(start, sizes.clamped(i, 0, total));
  }
  return index ? reduce_lanes(start, kWave, combine) : 0;
}

GENAI_DEVICE Span checked_span(const Counts& sizes, bool cumulative, int64_t index, int64_t start,
                               int64_t total, int32_t* clamp_flag) {
  const Span span = clamped_span(sizes, cumulative, index, start, total);
  if (clamp_flag && sizes[index] != span.size + (cumulative ? start : 0)) *clamp_flag = 1;
  return span;
}

GENAI_DEVICE Span span_of(const GroupedGemm& gemm, int64_t index, int32_t* clamp_flag = nullptr) {
  const Grouping& grouping = gemm.grouping;
  if (grouping.axis == GroupAxis::none) return {};
  const int64_t start =
      gemm.is_chained() ? start_of(grouping.sizes, grouping.cumulative, index, gemm.total()) : 0;
  return checked_span(grouping.sizes, grouping.cumulative, index, start, gemm.total(), clamp_flag);
}

}  // namespace genai_ops::gpu
