// The launch that sorts a mixture's pairs by expert. A block takes one expert.
#pragma once

#include "gpu_ops/moe/moe.h"
#include "gpu_ops/moe/sort.h"

// For an argument that a kernel indexes. CUDA would otherwise copy it to each thread's stack.
#ifdef __HIP__
#define GENAI_INDEXED
#else
#define GENAI_INDEXED __grid_constant__
#endif

namespace genai_ops::gpu {

// Where an expert's entries start in a table that has one for each `rows` of its span. It leaves
// room for every expert, with no need to know the others' sizes. While decoding, most experts have
// no rows, and there are fewer rows than experts.
constexpr int64_t first_band(int64_t expert, int64_t start, int64_t rows) {
  return std::min(start, start / rows + expert);
}

// An expert's share of such a table. Those of its entries that it does not need must be blank.
constexpr Span bands_of(const GroupedGemm& gemm, int64_t expert, Span span, int64_t rows) {
  const int64_t end = expert + 1 < gemm.grouping.count ? span.start + span.size : gemm.total();
  const int64_t first = first_band(expert, span.start, rows);
  return {first, first_band(expert + 1, end, rows) - first};
}

// The index that stands for one of the experts held, or one past them all if the mask marks too
// few. The whole wave must call it.
GENAI_DEVICE int64_t index_of_expert(const SortWork& work, int64_t expert) {
  const Routing& routing = work.routing;
  if (!routing.is_compact) return expert;
  const int lane = threadIdx.x % kWave;
  int64_t before = 0, found = routing.index_count;
  for (int64_t first = 0; first < routing.index_count; first += kWave) {
    const bool is_local = first + lane < routing.index_count && routing.is_local(first + lane);
    const uint64_t lanes = lanes_where(is_local);
    const int64_t place = before + __popcll(lanes & ((uint64_t{1} << lane) - 1));
    if (const uint64_t own = lanes_where(is_local && place == expert)) {
      found = first + __popcll(own - 1);
    }
    before += __popcll(lanes);
  }
  if (before != work.experts) *work.clamp_flag = 1;
  return found;
}

// The first wave of a block calls tables.write(its expert, that one's span).
template <class Tables>
GENAI_KERNEL(kSortThreads, 1)
void sort_pairs_kernel(SortWork work, const GENAI_INDEXED Tables tables) {
  const Routing& routing = work.routing;
  const PairPlaces& places = work.places;
  const auto key_of = [&](int64_t pair) -> int64_t {
    const int64_t index = routing.indices[pair];
    return routing.is_valid(index) && routing.is_local(index) ? index : -1;
  };
  for (int64_t expert = blockIdx.x; expert < work.experts || !expert; expert += gridDim.x) {
    const int64_t index = index_of_expert(work, expert);
    // The last block also marks the pairs that no block takes.
    for (int64_t pair = threadIdx.x; expert + 1 >= work.experts && pair < work.pairs;
         pair += kSortThreads) {
      if (routing.is_bad(routing.indices[pair])) *work.clamp_flag = 1;
      if (key_of(pair) < 0 || key_of(pair) > index || !work.experts) places.rows[pair] = -1;
    }
    if (!work.experts) return;
    const Span span = place_items(work.pairs, index, key_of, [&](int64_t pair, int64_t row) {
      places.rows[pair] = row, places.experts[pair] = expert;
    });
    if (threadIdx.x == 0) places.spans[expert] = span;
    if (threadIdx.x < kWave) tables.write(expert, span);
  }
}

template <class Tables>
void sort_pairs(const Queue& queue, const SortWork& work, const Tables& tables) {
  launch(queue, "sort", sort_pairs_kernel<Tables>, {std::max<int64_t>(work.experts, 1)},
         kSortThreads, work, tables);
}

}  // namespace genai_ops::gpu
