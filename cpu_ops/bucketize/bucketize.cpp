// A counting sort. Each thread takes a run of bags, counts what it has for each bucket, and then
// fills its own stretch of each bucket from start to end.
#include <utility>

#include "cpu_ops/bucketize/index_types.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

// A BucketRule that multiplies in place of dividing, for even blocks and indices below 2^32.
class FastRule {
 public:
  explicit FastRule(const BucketRule& rule) : rule_(&rule) {
    if (rule.span < 2 || rule.span > UINT32_MAX) return;
    end_ = std::min<uint64_t>(rule.end, 1ull << 32), inverse_ = UINT64_MAX / rule.span + 1;
    span_ = rule.keeps_index ? 0 : rule.span;
  }

  [[gnu::always_inline]] Destination operator()(uint64_t index) const {
    if (index >= end_) [[unlikely]]
      return slowly(*rule_, index);
    const uint64_t bucket = static_cast<unsigned __int128>(inverse_) * index >> 64;
    return {bucket, index - bucket * span_};
  }

 private:
  [[gnu::noinline]] static Destination slowly(const BucketRule& rule, uint64_t index) {
    return rule(index);
  }

  const BucketRule* rule_;
  uint64_t end_ = 0, inverse_ = 0, span_ = 0;
};

template <class Index>
class Sorter {
 public:
  Sorter(const BucketizeProblem& problem, int threads)
      : p_(problem),
        stride_(p_.buckets + kCacheLine),
        places_(threads * stride_),
        counts_(places_) {
    for (int64_t feature = 0, bag = 0; feature < p_.features; ++feature) {
      rules_.emplace_back(p_, feature, p_.block_starts ? p_.block_starts[feature] : BlockStarts{});
      ends_.push_back(bag += p_.batch_sizes.data ? p_.batch_sizes[feature] : p_.bags / p_.features);
    }
  }

  void run(Worker worker) {
    const int64_t first_bag = worker.share_begin(p_.bags), end_bag = worker.share_end(p_.bags);
    int64_t first = 0;
    for (int64_t bag = 0; bag < first_bag; ++bag) first += p_.lengths[bag];
    int64_t* const places = places_.data() + worker.index * stride_;
    count(first_bag, end_bag, first, counts_.data() + worker.index * stride_, places);
    worker.wait_for_team();
    for (int64_t bucket = 0, place = 0; bucket < p_.buckets && worker.index == 0; ++bucket) {
      for (int other = 0; other < worker.team_size; ++other) {
        place += std::exchange(places_[other * stride_ + bucket], place);
      }
    }
    worker.wait_for_team();
    const bool extras =
        p_.new_weights || p_.new_positions.data || p_.permute.data || p_.mapping.data;
    extras ? scatter<true>(first_bag, end_bag, first, places)
           : scatter<false>(first_bag, end_bag, first, places);
  }

 private:
  // Calls body(the bag, its rule, its first index, its end).
  template <class Body>
  void for_bags(int64_t bag, int64_t end_bag, int64_t at, const Body& body) const {
    const Counts lengths = p_.lengths;
    for (int64_t feature = 0; bag < end_bag; ++feature) {
      const FastRule rule(rules_[feature]);
      for (const int64_t last = std::min(ends_[feature], end_bag); bag < last; ++bag) {
        const int64_t first = std::exchange(at, at + lengths[bag]);
        body(bag, rule, first, at);
      }
    }
  }

  void count(int64_t first_bag, int64_t end_bag, int64_t first, int64_t* counts,
             int64_t* totals) const {
    const uint8_t* const indices = p_.indices.data;
    const Integers new_lengths = p_.new_lengths;
    const int64_t buckets = p_.buckets, bags = p_.bags;
    for_bags(first_bag, end_bag, first, [=](int64_t bag, FastRule rule, int64_t at, int64_t end) {
      for (; at < end; ++at) ++counts[rule(read<Index>(indices, at)).bucket];
      for (int64_t bucket = 0; bucket < buckets; ++bucket) {
        const int64_t length = std::exchange(counts[bucket], 0);
        new_lengths.set(bucket * bags + bag, length), totals[bucket] += length;
      }
    });
  }

  template <bool kExtras>
  void scatter(int64_t first_bag, int64_t end_bag, int64_t first, int64_t* places) const {
    const BucketizeProblem p = p_;  // No store can then change it.
    for_bags(first_bag, end_bag, first, [&](int64_t, FastRule rule, int64_t start, int64_t end) {
      for (int64_t at = start; at < end; ++at) {
        const Destination to = rule(read<Index>(p.indices.data, at));
        const int64_t place = places[to.bucket]++;
        write(p.new_indices.data, place, Index(to.index));
        if (!kExtras) continue;
        if (p.permute.data) write(p.permute.data, at, Index(place));
        if (p.mapping.data) write(p.mapping.data, at, Index(to.bucket));
        if (p.new_positions.data) write(p.new_positions.data, place, Index(at - start));
        if (p.new_weights) p.move_weight(at, place);
      }
    });
  }

  const BucketizeProblem& p_;
  int64_t stride_;                        // Keeps the threads' counters on lines of their own.
  std::vector<int64_t> places_, counts_;  // For each thread and bucket.
  std::vector<BucketRule> rules_;
  std::vector<int64_t> ends_;  // Of each feature's bags.
};

}  // namespace

void bucketize(const Kernels&, const BucketizeProblem& p, int available) {
  const int threads = threads_for(8.0 * (p.index_count + p.bags * p.buckets), available);
  with_unsigned_type(p.indices.dtype, [&]<class Index>() {
    Sorter<Index> sorter(p, threads);
    run_team(threads, [&](Worker worker) { sorter.run(worker); });
  });
}

}  // namespace genai_ops::cpu
