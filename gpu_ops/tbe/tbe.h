// Embedding lookups on every GPU back end.
#pragma once

#include <cstring>

#include "gpu_ops/queue.h"

namespace genai_ops::gpu {

// How many rows a thread has in flight. Every factor gives the same bits.
struct Unroll {
  const char* name;
  bool pools;
  int factor;
};

// The first of each kind is the default. A pooled lookup waits for its loads, and so wants many
// at once. One with no bags stores as much as it loads, and wants the registers for more threads.
inline constexpr Unroll kUnrolls[] = {{"pooled_unroll4", true, 4},  {"pooled_unroll2", true, 2},
                                      {"pooled_unroll1", true, 1},  {"no_bag_unroll2", false, 2},
                                      {"no_bag_unroll4", false, 4}, {"no_bag_unroll1", false, 1}};

inline int unroll_factor(bool pools, const char* choice) {
  int factor = 0;
  for (const Unroll& unroll : kUnrolls) {
    if (unroll.pools == pools && (!factor || !std::strcmp(unroll.name, choice)))
      factor = unroll.factor;
  }
  return factor;
}

void tbe(const Queue& queue, const TbeProblem& problem);

}  // namespace genai_ops::gpu
