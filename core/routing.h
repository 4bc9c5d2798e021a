// The problems that the routing ops lower to. The core checks indices and counts on the host; a GPU
// clamps a bad count and skips a row with a bad index. No count of rows passes 2^31 - 1.
#pragma once

#include "core/arrays.h"

namespace genai_ops {

struct ExpertRange {
  int64_t first, count;

  // The expert's index within the range, or -1.
  constexpr int64_t local(int64_t expert) const {
    return expert >= first && expert < first + count ? expert - first : -1;
  }
};

// A score for each token and expert.
struct RoutingScores {
  Matrix matrix;
  Dtype dtype;
  int64_t experts;
};

// Picks each token's best experts, and sorts the pairs by expert and then by token.
struct TopKSortProblem {
  int64_t tokens, top_k;
  RoutingScores scores;
  ExpertRange range;  // Pairs with other experts are dropped.
  Counts valid_tokens;
  int32_t* counts;  // Each expert's, then `tokens`, and then the pairs that are kept.
  int32_t *expert_indices, *token_indices;  // -1 follows the last pair.
};

// Larger for the expert that a token prefers: NaN first, then by score, and then the lower expert.
// It is never 0.
constexpr uint64_t preference(float score, uint32_t expert) {
  const uint32_t bits = score == 0 ? 0 : __builtin_bit_cast(uint32_t, score);
  const uint32_t order = score != score ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t{order} << 32 | ~expert;
}
constexpr uint32_t preferred_expert(uint64_t preference) { return ~uint32_t(preference); }

// Moves rows between (rank, expert) order and (expert, rank) order. The second holds only the
// experts in the range, with no gaps.
struct Regrouping {
  int64_t ranks, experts;
  Counts counts;  // [ranks, experts]
  ExpertRange range;
  bool is_padded;   // In the first order, each rank has an equal share of the rows.
  bool to_experts;  // The result is in the second order.
  Integers totals;  // If so, the rows of each expert in the range, and then their sum.

  constexpr int64_t runs() const { return ranks * range.count; }
};

// The rows of one rank and expert.
struct RowRun {
  int64_t to, from, size;
};

// Where a row of the result comes from, or -1. The runs are in the result's order.
constexpr int64_t source_of(const RowRun* runs, int64_t count, int64_t row) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (runs[middle].to <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (low == 0) return -1;
  const RowRun& run = runs[low - 1];
  return row - run.to < run.size ? run.from + row - run.to : -1;
}

// y[i] = x[indices[i]], or the row that the regrouping gives. A row with no source becomes zeros.
struct GatherProblem {
  int64_t rows, x_rows, columns;
  Dtype x_dtype, y_dtype;  // They are the same, but that scaled rows may become fp32.
  Matrix x, y;
  Counts indices, valid_rows;
  Regrouping regrouping;  // It takes the place of `indices`, if it has ranks.
  // If set, row i is multiplied in fp32 by scores[indices[i], expert_indices[i]].
  bool is_scaled;
  RoutingScores scores;
  Counts expert_indices;
};

// y[indices[i]] += x[rank * rows + i], in the order of i. Floats are summed in fp32, starting from
// y, and rounded once. int32 sums wrap around.
struct ScatterAddProblem {
  int64_t rows, y_rows, columns;
  Dtype dtype;
  Matrix x, y;
  Counts indices;  // Without them, row i goes to row i.
  // If set, each rank takes as many of the rows as its counts add up to. The rest are skipped.
  bool is_counted = false;
  int64_t ranks = 1, counts_per_rank = 1;
  Counts counts{};
};

}  // namespace genai_ops
