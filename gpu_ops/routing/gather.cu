// Gathers rows, by index or by regrouping.
#include "core/routing.h"
#include "gpu_ops/mixed/places.h"
#include "gpu_ops/ops.h"
#include "gpu_ops/routing/rows.h"

namespace genai_ops::gpu {
namespace {

constexpr int kLoads = 4;  // For each lane and chunk.

// One wave lists the runs, and writes the totals. `spans` has room for each rank and expert.
GENAI_KERNEL(kWave, 1)
void runs_kernel(Regrouping r, int64_t rows, Span* spans, RowRun* runs, int32_t* clamp_flag) {
  // The counts of a share follow each other. Without padding, all ranks are in one.
  const int64_t shares = r.is_padded ? r.ranks : 1, share_rows = rows / shares;
  const int64_t count = r.is_padded ? r.experts : r.ranks * r.experts;
  for (int64_t share = 0; share < shares; ++share) {
    const Counts own{r.counts.data + share * count * (r.counts.dtype == Dtype::i32 ? 4 : 8),
                     r.counts.dtype};
    for_spans(own, false, count, share_rows, clamp_flag, [&](int64_t i, Span span) {
      if (i < count) spans[share * count + i] = {share * share_rows + span.start, span.size};
    });
  }
  __syncthreads();
  int64_t total = 0;
  for (int64_t i = threadIdx.x; i - threadIdx.x < r.runs(); i += kWave) {
    const int64_t e = i / r.ranks, rank = i % r.ranks;
    const Span span = i < r.runs() ? spans[rank * r.experts + r.range.first + e] : Span{};
    const int64_t start = sum_before(span.size, total);
    if (i < r.runs() && r.to_experts) runs[i] = {start, span.start, span.size};
    if (i < r.runs() && !r.to_experts) {
      runs[rank * r.range.count + e] = {span.start, start, span.size};
    }
  }
  if (!r.to_experts) return;
  __syncthreads();
  for (int64_t e = threadIdx.x; e < r.range.count; e += kWave) {
    const int64_t end = e + 1 < r.range.count ? runs[(e + 1) * r.ranks].to : total;
    r.totals.set(e, end - runs[e * r.ranks].to);
  }
  if (threadIdx.x == 0) r.totals.set(r.range.count, total);
}

// The row of x that a row of y comes from, or -1.
GENAI_DEVICE int64_t find_source(const GatherProblem& p, const RowRun* runs, int64_t row,
                                 int32_t* clamp_flag) {
  if (p.regrouping.ranks) return source_of(runs, p.regrouping.runs(), row);
  if (p.valid_rows.data && row >= checked_count(p.valid_rows, 0, p.rows, clamp_flag)) return -1;
  const bool is_bad =
      uint64_t(p.indices[row]) >= uint64_t(p.x_rows) ||
      (p.is_scaled && uint64_t(p.expert_indices[row]) >= uint64_t(p.scores.experts));
  if (is_bad) *clamp_flag = 1;
  return is_bad ? -1 : p.indices[row];
}

// Rows that are not scaled move as bytes, which Dtype::u8 stands for.
template <int kVector, Dtype kIn, Dtype kOut>
GENAI_KERNEL(kRowThreads, 1)
void gather_kernel(GatherProblem p, RowChunks chunks, const RowRun* runs, int32_t* clamp_flag) {
  constexpr int kInBytes = size_of(kIn), kOutBytes = size_of(kOut);
  chunks.each([&](int64_t row, int64_t chunk) {
    const int64_t source = find_source(p, runs, row, clamp_flag);
    const int64_t first = (chunk * kLoads * kWave + threadIdx.x % kWave) * kVector;
    Packed<kVector, kInBytes> x[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t column = first + i * kWave * kVector;
      if (source >= 0 && column < p.columns) x[i] = x[i].load(p.x.row(source) + column * kInBytes);
    }
    float score = 0;
    if (kIn != Dtype::u8 && source >= 0) {
      score = read_float(p.scores.matrix.row(source), p.scores.dtype, p.expert_indices[row]);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      Packed<kVector, kOutBytes> y{};
      if constexpr (kIn == Dtype::u8) {
        y = x[i];
      } else {
#pragma unroll
        for (int j = 0; j < kVector; ++j) {
          y.set(j, rounded_bits(kOut, value_of(kIn, x[i].get(j)) * score));
        }
      }
      const int64_t column = first + i * kWave * kVector;
      if (column < p.columns) y.store(p.y.row(row) + column * kOutBytes);
    }
  });
}

template <Dtype kIn, Dtype kOut>
void launch_gather(const Queue& queue, const GatherProblem& p, const RowRun* runs) {
  constexpr int kWide = kIn == Dtype::u8 ? kChunk : kRowVector;
  const bool is_wide = has_vectors(p.x, p.y, p.columns, kWide);
  const RowChunks chunks(p.rows, p.columns, kLoads * kWave * (is_wide ? kWide : 1));
  launch(queue, "gather rows",
         is_wide ? gather_kernel<kWide, kIn, kOut> : gather_kernel<1, kIn, kOut>, chunks.grid(),
         kRowThreads, p, chunks, runs, queue.clamp_flag());
}

template <Dtype kIn>
void launch_scaled(const Queue& queue, const GatherProblem& p) {
  p.y_dtype == kIn ? launch_gather<kIn, kIn>(queue, p, nullptr)
                   : launch_gather<kIn, Dtype::f32>(queue, p, nullptr);
}

}  // namespace

void gather(const Queue& queue, const GatherProblem& p) {
  if (p.is_scaled) {
    if (p.x_dtype == Dtype::bf16) return launch_scaled<Dtype::bf16>(queue, p);
    if (p.x_dtype == Dtype::f16) return launch_scaled<Dtype::f16>(queue, p);
    return launch_scaled<Dtype::f32>(queue, p);
  }
  RowRun* runs = nullptr;
  if (const Regrouping& r = p.regrouping; r.ranks) {
    runs = queue.allocate_array<RowRun>(r.runs());
    launch(queue, "list runs", runs_kernel, {1}, kWave, r, p.rows,
           queue.allocate_array<Span>(r.ranks * r.experts), runs, queue.clamp_flag());
  }
  GatherProblem as_bytes = p;
  as_bytes.columns *= size_of(p.x_dtype);
  launch_gather<Dtype::u8, Dtype::u8>(queue, as_bytes, runs);
}

}  // namespace genai_ops::gpu
