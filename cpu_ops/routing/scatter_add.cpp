// Sorts rows by where they go, so that one thread finds each sum, in a fixed order.
#include "core/routing.h"
#include "cpu_ops/moe/sort.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

constexpr int64_t kColumnsAtOnce = 2048;  // Their sums stay in L1.
static_assert(kColumnsAtOnce % kWidestVector == 0);

// Adds `sources`, which are rows of x, to some columns of a row of y.
void add_rows(const QuantizeKernels& kernels, const ScatterAddProblem& p,
              std::span<const int64_t> sources, int64_t row, int64_t column) {
  const int64_t count = std::min(kColumnsAtOnce, p.columns - column);
  const int64_t offset = column * size_of(p.dtype);
  uint8_t* const y = p.y.row(row) + offset;
  if (p.dtype == Dtype::i32) {
    for (const int64_t source : sources) {
      const uint8_t* const x = p.x.row(source) + offset;
      for (int64_t i = 0; i < count; ++i) write(y, i, read<uint32_t>(y, i) + read<uint32_t>(x, i));
    }
    return;
  }
  alignas(64) float sums[kColumnsAtOnce];
  std::fill(sums + count, sums + round_up(count, kWidestVector), 0);
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(sums);
  kernels.multiply_row[p.dtype][Dtype::f32](y, 1, bytes, count);
  for (const int64_t source : sources) {
    kernels.add_row[p.dtype](p.x.row(source) + offset, 1, sums, count);
  }
  kernels.multiply_row[Dtype::f32][p.dtype](bytes, 1, y, count);
}

}  // namespace

void scatter_add(const Kernels& kernels, const ScatterAddProblem& p, int threads) {
  if (p.rows == 0 || p.columns == 0) return;
  std::vector<int64_t> targets, sources;
  for (int64_t rank = 0, row = 0; rank < p.ranks; ++rank) {
    int64_t end = p.is_counted ? row : p.rows;
    for (int64_t i = 0; p.is_counted && i < p.counts_per_rank; ++i) {
      end += p.counts.clamped(rank * p.counts_per_rank + i, 0, p.rows - end);
    }
    for (; row < end; ++row) {
      targets.push_back(p.indices.data ? p.indices[row] : row);
      sources.push_back(rank * p.rows + row);
    }
  }
  Sorted sorted(targets, p.y_rows);
  for (int64_t& item : sorted.items) item = sources[item];

  const int64_t across = ceil_div(p.columns, kColumnsAtOnce);
  threads = threads_for(4.0 * sources.size() * p.columns, threads);
  parallel_for(p.y_rows * across, threads, [&](int64_t index) {
    const int64_t row = index / across, start = sorted.starts[row];
    if (const int64_t count = sorted.starts[row + 1] - start) {
      add_rows(kernels.quantize, p, std::span(sorted.items).subspan(start, count), row,
               index % across * kColumnsAtOnce);
    }
  });
}

}  // namespace genai_ops::cpu
