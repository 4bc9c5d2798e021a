// Picks each token's experts, and sorts the pairs.
#include <functional>

#include "core/routing.h"
#include "cpu_ops/memory.h"
#include "cpu_ops/moe/sort.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {

void top_k_sort(const Kernels& kernels, const TopKSortProblem& p, int threads) {
  const int64_t experts = p.scores.experts;
  const int64_t tokens = p.valid_tokens.data ? p.valid_tokens.clamped(0, 0, p.tokens) : p.tokens;
  const auto widen = kernels.quantize.multiply_row[p.scores.dtype][Dtype::f32];
  threads = threads_for(32.0 * tokens * experts, threads);
  const int64_t stride = experts + kThreadGapBytes / sizeof(float);
  std::vector<float> all_scores(threads * stride);
  std::vector<uint64_t> all_preferences(threads * stride);
  std::vector<int64_t> picks(tokens * p.top_k);
  run_team(threads, [&](Worker worker) {
    float* const scores = all_scores.data() + worker.index * stride;
    uint64_t* const best = all_preferences.data() + worker.index * stride;
    for (int64_t t = worker.share_begin(tokens), end = worker.share_end(tokens); t < end; ++t) {
      widen(p.scores.matrix.row(t), 1, reinterpret_cast<uint8_t*>(scores), experts);
      for (int64_t e = 0; e < experts; ++e) best[e] = preference(scores[e], e);
      std::partial_sort(best, best + p.top_k, best + experts, std::greater());
      for (int64_t i = 0; i < p.top_k; ++i) {
        picks[t * p.top_k + i] = p.range.local(preferred_expert(best[i]));
      }
    }
  });

  const Sorted sorted(picks, p.range.count);
  const int64_t kept = sorted.items.size();
  std::fill_n(p.counts, experts, 0);
  for (int64_t e = 0; e < p.range.count; ++e) {
    p.counts[p.range.first + e] = sorted.starts[e + 1] - sorted.starts[e];
  }
  p.counts[experts] = p.tokens, p.counts[experts + 1] = kept;
  for (int64_t i = 0; i < p.tokens * p.top_k; ++i) {
    p.expert_indices[i] = i < kept ? picks[sorted.items[i]] : -1;
    p.token_indices[i] = i < kept ? sorted.items[i] / p.top_k : -1;
  }
}

}  // namespace genai_ops::cpu
