// Each bucket fills from start to end, so one running place for each gives the whole permutation.
#include <atomic>
#include <vector>

#include "cpu_ops/bucketize/index_types.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

constexpr uint64_t kBagsAtOnce = 16;

// A thread's share of the bags. Returns whether the inputs agree there. Sums of bad ones may wrap.
// `starts` and `places` are [bags at once + 1, buckets].
template <class Length, class Index>
[[gnu::noinline]] bool fill(const PermuteProblem p, Worker worker, Index* starts, Index* places) {
  const uint64_t bags = p.bags, buckets = p.buckets, count = p.index_count;
  const uint64_t first_bag = worker.share_begin(bags), end_bag = worker.share_end(bags);
  Index total = 0;
  for (uint64_t bucket = 0, summed = 0; bucket < buckets; ++bucket) {
    for (; summed < bucket * bags + first_bag; ++summed)
      total += read<Length>(p.new_lengths.data, summed);
    starts[bucket] = total;
  }
  uint64_t at = 0;
  for (uint64_t bag = 0; bag < first_bag; ++bag) at += p.lengths[bag];
  for (uint64_t first = first_bag; first < end_bag; first += kBagsAtOnce) {
    const uint64_t some = std::min(kBagsAtOnce, end_bag - first), size = some * buckets;
    for (uint64_t bucket = 0; bucket < buckets; ++bucket) {
      Index* start = starts + bucket;
      Index sum = *start;
#pragma GCC unroll 4
      for (uint64_t bag = first; bag < first + some; ++bag) {
        *(start += buckets) = sum += read<Length>(p.new_lengths.data, bucket * bags + bag);
      }
    }
    std::copy_n(starts, size, places);
    for (uint64_t bag = 0; bag < some; ++bag) {
      const uint64_t length = p.lengths[first + bag];
      if (at > count || length > count - at) return false;
      Index* const own = places + bag * buckets;
      const auto place = [&](uint64_t i) {
        const uint64_t bucket = read<Index>(p.mapping.data, i);
        if (bucket < buckets) [[likely]]
          write(p.permute.data, i, own[bucket]++);
        return bucket < buckets;
      };
      const uint64_t end = at + length;
      for (; at + 4 <= end; at += 4) {
        if (!(place(at) && place(at + 1) && place(at + 2) && place(at + 3))) return false;
      }
      for (; at < end; ++at) {
        if (!place(at)) return false;
      }
    }
    // Each bag's places must end where the next one's start.
    if (!std::equal(places, places + size, starts + buckets)) return false;
    std::copy_n(starts + size, buckets, starts);
  }
  return end_bag < bags || at == count;
}

}  // namespace

void bucketized_permute(const Kernels&, const PermuteProblem& p, const Launch& launch) {
  const int threads = threads_for(2.0 * (p.index_count + p.bags * p.buckets), launch.threads);
  const int64_t stride =
      (kBagsAtOnce + 1) * p.buckets + kCacheLine;  // Keeps the threads' counters apart.
  std::atomic<bool> agree = true;
  with_unsigned_types(p.new_lengths.dtype, p.mapping.dtype, [&]<class Length, class Index>() {
    std::vector<Index> counters(2 * threads * stride);
    run_team(threads, [&](Worker worker) {
      Index* const own = counters.data() + 2 * worker.index * stride;
      if (!fill<Length, Index>(p, worker, own, own + stride)) agree = false;
    });
  });
  *launch.clamp_flag = !agree;
}

}  // namespace genai_ops::cpu
