// What an instruction set may supply for bucketize.
#pragma once

#include <cstdint>

namespace genai_ops::cpu {

inline constexpr int kFewBuckets = 8;

// Indices below 2^31, in few even buckets of `span` indices each.
struct FewBuckets {
  const uint8_t* indices;
  int64_t count;  // A multiple of kFewBuckets.
  uint32_t span;
  bool keeps_index;
  uint32_t* next_places;           // One for each of kFewBuckets, which the kernel moves on.
  uint32_t *places, *new_indices;  // One for each index.
};

// Null where there is none.
struct BucketizeKernels {
  void (*of_int32)(const FewBuckets&);
  void (*of_int64)(const FewBuckets&);
};

}  // namespace genai_ops::cpu
