// A stable sort with no atomics, for few keys. A block takes one key, and reads every item's.
#pragma once

#include "gpu_ops/wave.h"

namespace genai_ops::gpu {

inline constexpr int kSortWaves = 4, kSortThreads = kSortWaves * kWave;

// Calls place(item, its index once sorted) for the items that have `key`, and gives their span.
// Items for which key_of(item) is negative are left out. The whole block must call it.
template <class KeyOf, class Place>
GENAI_DEVICE Span place_items(int32_t count, int64_t key, const KeyOf& key_of, const Place& place) {
  __shared__ int32_t smaller_in[kSortWaves], equal_in[kSortWaves];
  const int lane = threadIdx.x % kWave, wave = threadIdx.x / kWave;
  const int64_t stretch = round_up(ceil_div(count, kSortWaves), kWave), begin = wave * stretch;
  const int64_t end = begin + stretch < count ? begin + stretch : count;
  int32_t smaller = 0, equal = 0;
  for (int64_t item = begin + lane; item < end; item += kWave) {
    const int64_t own = key_of(item);
    smaller += own >= 0 && own < key, equal += own == key;
  }
  const auto add = [](int32_t a, int32_t b) { return a + b; };
  smaller = reduce_lanes(smaller, kWave, add), equal = reduce_lanes(equal, kWave, add);
  if (lane == 0) smaller_in[wave] = smaller, equal_in[wave] = equal;
  __syncthreads();
  Span span{};
  int64_t next = 0;
  for (int each = 0; each < kSortWaves; ++each) {
    span.start += smaller_in[each], span.size += equal_in[each];
    next += smaller_in[each] + (each < wave ? equal_in[each] : 0);
  }
  __syncthreads();
  for (int64_t first = begin; equal && first < end; first += kWave) {
    const bool is_own = first + lane < end && key_of(first + lane) == key;
    const uint64_t lanes = lanes_where(is_own);
    if (is_own) place(first + lane, next + __popcll(lanes & ((uint64_t{1} << lane) - 1)));
    next += __popcll(lanes);
  }
  return span;
}

}  // namespace genai_ops::gpu
