// A counting sort. Each thread takes a run of bags, counts what it has for each bucket, and then
// fills its own stretch of each bucket from start to end.
#include <cstring>
#include <numeric>
#include <span>
#include <utility>

#include "cpu_ops/bucketize/index_types.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

// With no branch, the compiler takes this a vector at a time, and the loops after it need no check.
template <class Index>
bool are_all_below(const uint8_t* values, int64_t count, uint64_t limit) {
  constexpr Index kSign = Index{1} << (8 * sizeof(Index) - 1);
  const Index last = (limit < kSign ? limit : kSign) - 1;
  Index signs = 0;
  for (int64_t i = 0; i < count; ++i)
    signs |= read<Index>(values, i) | (last - read<Index>(values, i));
  return !(signs & kSign);
}

// A BucketRule that multiplies in place of dividing, for even blocks and indices below `end`.
struct FastRule {
  explicit FastRule(const BucketRule& rule) {
    if (rule.span < 2 || rule.span > UINT32_MAX) return;
    end = std::min<uint64_t>(rule.end, 1ull << 32), inverse = UINT64_MAX / rule.span + 1;
    span = rule.keeps_index ? 0 : rule.span;
  }

  Destination operator()(uint64_t index) const {
    const uint64_t bucket = static_cast<unsigned __int128>(inverse) * index >> 64;
    return {bucket, index - bucket * span};
  }

  uint64_t end = 0, inverse = 0, span = 0;
};

// The same in 64 bits and fewer instructions, where the product neither overflows nor errs.
struct FastestRule {
  static constexpr int kShift = 54;
  static bool suits(const BucketRule& rule) {
    return rule.span && rule.buckets <= 512 && rule.end <= (1ull << kShift) / rule.span;
  }
  explicit FastestRule(const BucketRule& rule)
      : inverse(ceil_div(1ll << kShift, rule.span)), span(rule.keeps_index ? 0 : rule.span) {}

  Destination operator()(uint64_t index) const {
    const uint64_t bucket = index * inverse >> kShift;
    return {bucket, index - bucket * span};
  }

  uint64_t inverse, span;
};

template <class Length, class Index>
class Sorter {
 public:
  Sorter(const BucketizeKernels& kernels, const BucketizeProblem& problem, int threads)
      : p_(problem),
        place_few_(sizeof(Index) == 4 ? kernels.of_int32 : kernels.of_int64),
        stride_(p_.buckets + kCacheLine),
        places_(threads * stride_),
        counts_(threads * stride_ * kBagsAtOnce),
        runs_(threads * p_.features) {
    for (int64_t feature = 0, bag = 0; feature < p_.features; ++feature) {
      rules_.emplace_back(p_, feature, p_.block_starts ? p_.block_starts[feature] : BlockStarts{});
      ends_.push_back(bag += p_.batch_sizes.data ? p_.batch_sizes[feature] : p_.bags / p_.features);
    }
  }

  void run(Worker worker) {
    Index* const places = places_.data() + worker.index * stride_;
    Length* const counts = counts_.data() + worker.index * stride_ * kBagsAtOnce;
    const std::span<const Run> runs = runs_of(worker);
    for (const Run& run : runs) run.with_rule([&](auto rule) { count(run, rule, counts, places); });
    worker.wait_for_team();
    for (int64_t bucket = 0, place = 0; bucket < p_.buckets && worker.index == 0; ++bucket) {
      for (int other = 0; other < worker.team_size; ++other) {
        place += std::exchange(places_[other * stride_ + bucket], place);
      }
    }
    worker.wait_for_team();
    for (const Run& run : runs) run.with_rule([&](auto rule) { fill(run, rule, places); });
  }

 private:
  // A bucket's lengths lie far from the next one's, so they are written a cache line at a time.
  static constexpr int64_t kBagsAtOnce = 16, kIndicesAtOnce = 1024;

  // A thread's bags of one feature, and their indices.
  struct Run {
    template <class Body>
    void with_rule(const Body& body) const {
      if (is_plain) return body(FastestRule(*rule));
      const FastRule fast(*rule);
      body([fast, slow = rule](uint64_t index) {
        return index < fast.end ? fast(index) : (*slow)(index);
      });
    }

    const BucketRule* rule;
    int64_t first_bag, end_bag, first, end;
    bool is_plain;
  };

  Length length(int64_t bag) const { return read<Length>(p_.lengths.data, bag); }

  std::span<const Run> runs_of(Worker worker) {
    Run* const runs = runs_.data() + worker.index * p_.features;
    size_t count = 0;
    const int64_t end_bag = worker.share_end(p_.bags);
    int64_t bag = 0, at = 0;
    for (const int64_t first = worker.share_begin(p_.bags); bag < first; ++bag) at += length(bag);
    for (int64_t feature = 0; bag < end_bag; ++feature) {
      const int64_t first_bag = bag, first = at;
      for (const int64_t last = std::min(ends_[feature], end_bag); bag < last; ++bag)
        at += length(bag);
      if (bag == first_bag) continue;
      const BucketRule& rule = rules_[feature];
      const bool is_plain =
          FastestRule::suits(rule) &&
          are_all_below<Index>(p_.indices.data + first * sizeof(Index), at - first, rule.end);
      runs[count++] = {&rules_[feature], first_bag, bag, first, at, is_plain};
    }
    return {runs, count};
  }

  template <class Rule>
  [[gnu::noinline]] void count(const Run& run, const Rule rule, Length* counts,
                               Index* totals) const {
    const uint8_t* index = p_.indices.data + run.first * sizeof(Index);
    for (int64_t first = run.first_bag; first < run.end_bag; first += kBagsAtOnce) {
      const int64_t bags = std::min(kBagsAtOnce, run.end_bag - first);
      // A short bag's few counts fit the bytes of a register, and then take no stores.
      static constexpr uint64_t kOnes[] = {1,          1 << 8,     1 << 16,    1 << 24,
                                           1ull << 32, 1ull << 40, 1ull << 48, 1ull << 56};
      const bool are_few = p_.buckets <= kFewBuckets;
      uint32_t small_counts[2][kBagsAtOnce] = {};
      for (int64_t bag = 0; bag < bags; ++bag) {
        const uint8_t* const end = index + length(first + bag) * sizeof(Index);
        if (are_few && length(first + bag) <= UINT8_MAX) {
          uint64_t bytes = 0;
#pragma GCC unroll 4
          for (; index != end; index += sizeof(Index))
            bytes += kOnes[rule(read<Index>(index)).bucket];
          small_counts[0][bag] = bytes, small_counts[1][bag] = bytes >> 32;
          continue;
        }
#pragma GCC unroll 4
        for (; index != end; index += sizeof(Index))
          ++counts[rule(read<Index>(index)).bucket * kBagsAtOnce + bag];
      }
      for (int64_t bucket = 0; bucket < p_.buckets; ++bucket) {
        Length* const own = counts + bucket * kBagsAtOnce;
        for (int bag = 0; are_few && bag < kBagsAtOnce; ++bag) {
          own[bag] += small_counts[bucket / 4][bag] >> bucket % 4 * 8 & 0xFF;
        }
        uint8_t* const to = p_.new_lengths.data + (bucket * p_.bags + first) * sizeof(Length);
        bags == kBagsAtOnce ? std::memcpy(to, own, kBagsAtOnce * sizeof(Length))
                            : std::memcpy(to, own, bags * sizeof(Length));
        totals[bucket] += std::accumulate(own, own + kBagsAtOnce, Index{0});
        std::fill_n(own, kBagsAtOnce, 0);
      }
    }
  }

  template <class Rule>
  [[gnu::noinline]] static void move_indices(const Rule rule, const uint8_t* indices, int64_t count,
                                             Index* next_places, uint8_t* places,
                                             uint8_t* new_indices) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      const Destination to = rule(read<Index>(indices, i));
      const Index place = next_places[to.bucket]++;
      write(new_indices, place, Index(to.index)), write(places, i, place);
    }
  }

  // As move_indices, for as many as it returns.
  int64_t move_by_vectors(const Run& run, const uint8_t* indices, int64_t count, Index* next_places,
                          uint8_t* places) const {
    if (!place_few_ || !run.is_plain || p_.buckets > kFewBuckets || p_.index_count > INT32_MAX)
      return 0;
    static_assert(FastestRule::kShift + 3 <= 2 * 31, "a plain run's indices must be below 2^31");
    count -= count % kFewBuckets;
    uint32_t next[kFewBuckets], ranks[kIndicesAtOnce], values[kIndicesAtOnce];
    std::copy_n(next_places, kFewBuckets, next);
    place_few_(
        {indices, count, uint32_t(run.rule->span), run.rule->keeps_index, next, ranks, values});
    std::copy_n(next, kFewBuckets, next_places);
    for (int64_t i = 0; i < count; ++i) write(places, i, Index(ranks[i]));
    uint8_t* const to = p_.new_indices.data;
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) write(to, ranks[i], Index(values[i]));
    return count;
  }

  template <class Rule>
  void fill(const Run& run, const Rule rule, Index* next_places) const {
    const BucketizeProblem p = p_;  // No store can then change it.
    uint8_t own_places[kIndicesAtOnce * sizeof(Index)];
    int64_t bag = run.first_bag;
    Length position = 0;
    for (int64_t first = run.first; first < run.end; first += kIndicesAtOnce) {
      const int64_t count = std::min(kIndicesAtOnce, run.end - first),
                    skipped = first * sizeof(Index);
      const uint8_t* const indices = p.indices.data + skipped;
      uint8_t* const places = p.permute.data ? p.permute.data + skipped : own_places;
      const int64_t done = move_by_vectors(run, indices, count, next_places, places);
      move_indices(rule, indices + done * sizeof(Index), count - done, next_places,
                   places + done * sizeof(Index), p.new_indices.data);
      for (int64_t i = 0; p.mapping.data && i < count; ++i) {
        write(p.mapping.data, first + i, Index(rule(read<Index>(indices, i)).bucket));
      }
      for (int64_t i = 0; p.new_weights && i < count; ++i)
        p.move_weight(first + i, read<Index>(places, i));
      for (int64_t i = 0; p.new_positions.data && i < count; ++i) {
        while (position == length(bag)) ++bag, position = 0;
        write(p.new_positions.data, read<Index>(places, i), Index(position++));
      }
    }
  }

  const BucketizeProblem& p_;
  void (*place_few_)(const FewBuckets&);
  int64_t stride_;  // Keeps the threads' counters on lines of their own.
  // For each thread: by bucket, by bucket and bag, and by feature.
  std::vector<Index> places_;
  std::vector<Length> counts_;
  std::vector<Run> runs_;
  std::vector<BucketRule> rules_;
  std::vector<int64_t> ends_;  // Of each feature's bags.
};

}  // namespace

void bucketize(const Kernels& kernels, const BucketizeProblem& p, int available) {
  const int threads = threads_for(8.0 * (p.index_count + p.bags * p.buckets), available);
  with_unsigned_types(p.lengths.dtype, p.indices.dtype, [&]<class Length, class Index>() {
    Sorter<Length, Index> sorter(kernels.bucketize, p, threads);
    run_team(threads, [&](Worker worker) { sorter.run(worker); });
  });
}

}  // namespace genai_ops::cpu
