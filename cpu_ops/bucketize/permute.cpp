// Each bucket fills from start to end, so one running place for each gives the whole permutation.
#include <vector>

#include "cpu_ops/bucketize/index_types.h"
#include "cpu_ops/ops.h"

namespace genai_ops::cpu {
namespace {

// Returns whether the three inputs agree. Sums of bad ones may wrap around.
template <class Length, class Index>
bool fill(const PermuteProblem p) {
  std::vector<uint64_t> running(p.buckets);
  uint64_t *const places = running.data(), at = 0, total = 0, differences = 0;
  const uint64_t buckets = p.buckets, bags = p.bags, count = p.index_count;
  for (uint64_t bucket = 0; bucket < buckets; ++bucket) {
    places[bucket] = total;
    for (uint64_t bag = 0; bag < bags; ++bag)
      total += read<Length>(p.new_lengths.data, bucket * bags + bag);
  }
  std::vector<uint64_t> expected = running;
  for (uint64_t bag = 0; bag < bags; ++bag) {
    const uint64_t length = p.lengths[bag];
    if (length > count - at) return false;
    for (const uint64_t end = at + length; at < end; ++at) {
      const uint64_t bucket = read<Index>(p.mapping.data, at);
      if (bucket >= buckets) return false;
      write(p.permute.data, at, Index(places[bucket]++));
    }
    for (uint64_t bucket = 0; bucket < buckets; ++bucket) {
      expected[bucket] += read<Length>(p.new_lengths.data, bucket * bags + bag);
      differences |= expected[bucket] ^ places[bucket];
    }
  }
  return at == count && !differences;
}

}  // namespace

void bucketized_permute(const Kernels&, const PermuteProblem& p, const Launch& launch) {
  with_unsigned_type(p.new_lengths.dtype, [&]<class Length>() {
    with_unsigned_type(p.mapping.dtype,
                       [&]<class Index>() { *launch.clamp_flag = !fill<Length, Index>(p); });
  });
}

}  // namespace genai_ops::cpu
