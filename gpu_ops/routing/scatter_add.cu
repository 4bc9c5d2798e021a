// A radix sort brings together the rows that go to one place, in their own order. One lane then
// finds each sum, so no atomic operation decides how it is rounded.
#include <bit>
#include <utility>

#include "core/routing.h"
#include "gpu_ops/mixed/places.h"
#include "gpu_ops/moe/sort.h"
#include "gpu_ops/ops.h"
#include "gpu_ops/routing/rows.h"

namespace genai_ops::gpu {
namespace {

// A pass has a block for each value of its digit, and each block reads every move.
constexpr int kMostDigitBits = 7;
constexpr int kMovesPerLane = 8;

// A row of x that is skipped has the target y_rows, which sorts last.
struct Move {
  int32_t target, source;
};

// Blocks along y take the ranks.
GENAI_KERNEL(kWave, 1)
void moves_kernel(ScatterAddProblem p, Move* moves, int32_t* clamp_flag) {
  if (p.is_counted && blockIdx.x == 0 && blockIdx.y == 0) {
    for_spans(p.counts, false, p.ranks * p.counts_per_rank, p.rows, clamp_flag,
              [](int64_t, Span) {});
  }
  for (int64_t rank = blockIdx.y; rank < p.ranks; rank += gridDim.y) {
    int64_t start = 0, end = p.rows;
    if (p.is_counted) {
      start = start_of(p.counts, false, rank * p.counts_per_rank, p.rows);
      end = start_of(p.counts, false, (rank + 1) * p.counts_per_rank, p.rows);
    }
    const int64_t stop = rank + 1 == p.ranks ? p.rows : end;
    for (int64_t row = start + blockIdx.x * kWave + threadIdx.x; row < stop;
         row += gridDim.x * kWave) {
      int64_t target = row >= end ? p.y_rows : p.indices.data ? p.indices[row] : row;
      if (row < end && uint64_t(target) >= uint64_t(p.y_rows)) target = p.y_rows, *clamp_flag = 1;
      moves[row] = {int32_t(target), int32_t(rank * p.rows + row)};
    }
  }
}

// A block for each value of the digit.
GENAI_KERNEL(kSortThreads, 1)
void digit_kernel(const Move* moves, int32_t count, int shift, int32_t mask, Move* sorted) {
  place_items(
      count, blockIdx.x, [&](int64_t i) { return moves[i].target >> shift & mask; },
      [&](int64_t i, int64_t at) { sorted[at] = moves[i]; });
}

// The wave of a target's first move adds them all.
template <int kVector, Dtype kType>
GENAI_KERNEL(kRowThreads, 1)
void add_kernel(ScatterAddProblem p, RowChunks chunks, const Move* moves) {
  constexpr int kBytes = size_of(kType);
  constexpr bool kIsInteger = kType == Dtype::i32;
  using Vector = Packed<kVector, kBytes>;
  const auto value = [](uint32_t bits) {
    if constexpr (kIsInteger) {
      return bits;
    } else {
      return value_of(kType, bits);
    }
  };
  chunks.each([&](int64_t first, int64_t chunk) {
    const int32_t target = moves[first].target;
    const int64_t column = (chunk * kWave + threadIdx.x % kWave) * kVector;
    if (target == p.y_rows || (first && moves[first - 1].target == target)) return;
    if (column >= p.columns) return;
    uint8_t* const y = p.y.row(target) + column * kBytes;
    const Vector before = Vector::load(y);
    decltype(value(0)) sums[kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) sums[j] = value(before.get(j));
    for (int64_t i = first; i < p.rows && moves[i].target == target; ++i) {
      const Vector x = Vector::load(p.x.row(moves[i].source) + column * kBytes);
#pragma unroll
      for (int j = 0; j < kVector; ++j) sums[j] += value(x.get(j));
    }
    Vector after{};
#pragma unroll
    for (int j = 0; j < kVector; ++j) {
      after.set(j, kIsInteger ? uint32_t(sums[j]) : rounded_bits(kType, sums[j]));
    }
    after.store(y);
  });
}

const Move* sorted_moves(const Queue& queue, const ScatterAddProblem& p) {
  Move* moves = queue.allocate_array<Move>(2 * p.rows);
  Move* spare = moves + p.rows;
  const int64_t blocks = ceil_div(p.rows, p.ranks * kWave * kMovesPerLane);
  launch(queue, "list moves", moves_kernel, {std::max<int64_t>(blocks, 1), p.ranks}, kWave, p,
         moves, queue.clamp_flag());
  if (!p.indices.data || p.rows < 2) return moves;
  const int bits = std::bit_width(uint64_t(p.y_rows));
  for (int shift = 0; shift < bits; std::swap(moves, spare)) {
    const int digit_bits = ceil_div(bits - shift, ceil_div(bits - shift, kMostDigitBits));
    const int32_t mask = (1 << digit_bits) - 1;
    launch(queue, "sort moves", digit_kernel, {std::min<int64_t>(mask, p.y_rows >> shift) + 1},
           kSortThreads, moves, int32_t(p.rows), shift, mask, spare);
    shift += digit_bits;
  }
  return moves;
}

template <Dtype kType>
void launch_add(const Queue& queue, const ScatterAddProblem& p, const Move* moves) {
  const bool is_wide = has_vectors(p.x, p.y, p.columns, kRowVector);
  const RowChunks chunks(p.rows, p.columns, kWave * (is_wide ? kRowVector : 1));
  launch(queue, "add rows", is_wide ? add_kernel<kRowVector, kType> : add_kernel<1, kType>,
         chunks.grid(), kRowThreads, p, chunks, moves);
}

}  // namespace

void scatter_add(const Queue& queue, const ScatterAddProblem& p) {
  const Move* const moves = sorted_moves(queue, p);
  if (p.dtype == Dtype::bf16) return launch_add<Dtype::bf16>(queue, p, moves);
  if (p.dtype == Dtype::f16) return launch_add<Dtype::f16>(queue, p, moves);
  if (p.dtype == Dtype::f32) return launch_add<Dtype::f32>(queue, p, moves);
  launch_add<Dtype::i32>(queue, p, moves);
}

}  // namespace genai_ops::gpu
