// Gathers rows, by index or by regrouping.
#include <cstring>

#include "core/routing.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

// It also writes the totals.
std::vector<RowRun> runs_of(const Regrouping& r, int64_t rows) {
  std::vector<RowRun> by_rank, by_expert;
  for (int64_t rank = 0, start = 0, end = rows; rank < r.ranks; ++rank) {
    if (r.is_padded) start = rank * (rows / r.ranks), end = start + rows / r.ranks;
    for (int64_t e = 0; e < r.experts; ++e) {
      const int64_t size = r.counts.clamped(rank * r.experts + e, 0, end - start);
      if (r.range.local(e) >= 0) by_rank.push_back({start, 0, size});
      start += size;
    }
  }
  int64_t total = 0;
  for (int64_t e = 0; e < r.range.count; ++e) {
    const int64_t before = total;
    for (int64_t rank = 0; rank < r.ranks; ++rank) {
      RowRun& run = by_rank[rank * r.range.count + e];
      run.from = total, total += run.size;
      by_expert.push_back({run.from, run.to, run.size});
    }
    if (r.to_experts) r.totals.set(e, total - before);
  }
  if (r.to_experts) r.totals.set(r.range.count, total);
  return r.to_experts ? by_expert : by_rank;
}

}  // namespace

void gather(const Kernels& kernels, const GatherProblem& p, int threads) {
  const std::vector<RowRun> runs = runs_of(p.regrouping, p.rows);
  if (p.columns == 0) return;
  const int64_t bytes = p.columns * size_of(p.y_dtype);
  const int64_t valid = p.valid_rows.data ? p.valid_rows.clamped(0, 0, p.rows) : p.rows;
  const auto& multiply = kernels.quantize.multiply_row;
  parallel_for(p.rows, threads_for(2.0 * p.rows * bytes, threads), [&](int64_t row) {
    const int64_t source = p.regrouping.ranks ? source_of(runs.data(), runs.size(), row)
                           : row < valid      ? p.indices[row]
                                              : -1;
    if (source < 0) {
      std::memset(p.y.row(row), 0, bytes);
    } else if (!p.is_scaled) {
      std::memcpy(p.y.row(row), p.x.row(source), bytes);
    } else {
      const int64_t offset = p.expert_indices[row] * size_of(p.scores.dtype);
      float score;
      multiply[p.scores.dtype][Dtype::f32](p.scores.matrix.row(source) + offset, 1,
                                           reinterpret_cast<uint8_t*>(&score), 1);
      multiply[p.x_dtype][p.y_dtype](p.x.row(source), score, p.y.row(row), p.columns);
    }
  });
}

}  // namespace genai_ops::cpu
