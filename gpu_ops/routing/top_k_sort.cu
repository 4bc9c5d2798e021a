// A wave picks a token's experts. Then a block for each expert puts its pairs in place.
#include "core/routing.h"
#include "gpu_ops/elements.h"
#include "gpu_ops/moe/sort.h"
#include "gpu_ops/ops.h"

namespace genai_ops::gpu {
namespace {

// `picks` gets each pair's expert within the range, or -1.
GENAI_KERNEL(kSortThreads, 1)
void pick_kernel(TopKSortProblem p, int32_t* picks, int32_t* clamp_flag) {
  using Preference = unsigned long long;
  const int lane = threadIdx.x % kWave;
  const int64_t valid =
      p.valid_tokens.data ? checked_count(p.valid_tokens, 0, p.tokens, clamp_flag) : p.tokens;
  for (int64_t token = blockIdx.x * kSortWaves + threadIdx.x / kWave; token < p.tokens;
       token += gridDim.x * kSortWaves) {
    int32_t* const own = picks + token * p.top_k;
    if (token >= valid) {
      for (int64_t i = lane; i < p.top_k; i += kWave) own[i] = -1;
      continue;
    }
    Preference last = 0;
    for (int64_t i = 0; i < p.top_k; ++i) {
      Preference best = 0;
      for (int64_t e = lane; e < p.scores.experts; e += kWave) {
        const Preference next =
            preference(read_float(p.scores.matrix.row(token), p.scores.dtype, e), e);
        if ((i == 0 || next < last) && next > best) best = next;
      }
      last = reduce_lanes(best, kWave, [](Preference a, Preference b) { return a > b ? a : b; });
      if (lane == 0) own[i] = p.range.local(preferred_expert(last));
    }
  }
}

// The key after the last expert's has no pairs. Its block writes all that belongs to no expert.
GENAI_KERNEL(kSortThreads, 1)
void place_kernel(TopKSortProblem p, const int32_t* picks) {
  const int32_t top_k = p.top_k, pairs = p.tokens * top_k;
  for (int64_t key = blockIdx.x; key <= p.range.count; key += gridDim.x) {
    const Span span = place_items(
        pairs, key, [&](int64_t pair) { return picks[pair]; },
        [&](int32_t pair, int64_t at) {
          p.expert_indices[at] = key, p.token_indices[at] = pair / top_k;
        });
    if (key < p.range.count) {
      if (threadIdx.x == 0) p.counts[p.range.first + key] = span.size;
      continue;
    }
    for (int64_t e = threadIdx.x; e < p.scores.experts; e += kSortThreads) {
      if (p.range.local(e) < 0) p.counts[e] = 0;
    }
    if (threadIdx.x < 2) {
      p.counts[p.scores.experts + threadIdx.x] = threadIdx.x ? span.start : p.tokens;
    }
    for (int64_t at = span.start + threadIdx.x; at < pairs; at += kSortThreads) {
      p.expert_indices[at] = p.token_indices[at] = -1;
    }
  }
}

}  // namespace

void top_k_sort(const Queue& queue, const TopKSortProblem& p) {
  int32_t* const picks = queue.allocate_array<int32_t>(p.tokens * p.top_k);
  launch(queue, "pick experts", pick_kernel, {std::max<int64_t>(ceil_div(p.tokens, kSortWaves), 1)},
         kSortThreads, p, picks, queue.clamp_flag());
  launch(queue, "sort pairs", place_kernel, {p.range.count + 1}, kSortThreads, p, picks);
}

}  // namespace genai_ops::gpu
