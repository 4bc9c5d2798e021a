// Finds where each group is, on the device, so that no call waits for it.
#pragma once

#include "core/mixed.h"
#include "gpu_ops/wave.h"

namespace genai_ops::gpu {

// Gives each lane what `carry` and the lanes before it come to, and leaves the whole in `carry`.
template <class Combine>
GENAI_DEVICE int64_t scan_lanes(long long own, int64_t& carry, const Combine& combine) {
  const int lane = threadIdx.x % kWave;
  for (int back = 1; back < kWave; back *= 2) {
    const long long earlier = from_lane(own, max(lane - back, 0));
    if (lane >= back) own = combine(earlier, own);
  }
  const long long before = from_lane(own, max(lane - 1, 0)), start = carry;
  carry = combine(start, from_lane(own, kWave - 1));
  return lane ? combine(start, before) : start;
}

GENAI_DEVICE int64_t sum_before(int64_t own, int64_t& carry) {
  return scan_lanes(own, carry, [](long long a, long long b) { return a + b; });
}

// One wave calls body(a group's index, its span), with all its lanes at once. Past the last group,
// the spans are empty.
template <class Body>
GENAI_DEVICE void for_spans(const Counts& sizes, bool cumulative, int64_t count, int64_t total,
                            int32_t* clamp_flag, const Body& body) {
  int64_t end = 0;
  for (int64_t index = threadIdx.x; index - threadIdx.x < count; index += kWave) {
    const int64_t start =
        scan_lanes(index < count ? sizes.clamped(index, 0, total) : 0, end,
                   [=](long long a, long long b) { return end_of_both(a, b, cumulative, total); });
    body(index, index < count ? checked_span(sizes, cumulative, index, start, total, clamp_flag)
                              : Span{start, 0});
  }
}

}  // namespace genai_ops::gpu
