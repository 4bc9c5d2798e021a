// Quantization in one launch, where a team of threads can take all that shares a scale: a row, a
// block, or a small tensor. A tile that fits the team's registers is read once, and others twice.
#pragma once

#include <bit>

#include "gpu_ops/dependents.h"
#include "gpu_ops/quantize/encoder.h"
#include "gpu_ops/quantize/silu.h"
#include "gpu_ops/wave.h"

namespace genai_ops::gpu {

template <class Shape>
struct TileJob {
  QuantizeProblem p;
  Encoder encoder;
  Walk<Shape::kVector> walk;  // Its width is a tile's.
  int64_t height, across, tiles;
  int team;               // A power of two.
  const int64_t* bounds;  // Where each group's rows start, then the rest's, then the end.
  int32_t* clamp_flag;
};

// The whole block must call this.
template <class Shape>
GENAI_DEVICE uint32_t largest_in_team(uint32_t value, int team) {
  __shared__ uint32_t of_wave[Shape::kWaves];
  value = largest_in_lanes(value, min(team, kWave));
  if (team <= kWave) return value;
  if (threadIdx.x % kWave == 0) of_wave[threadIdx.x / kWave] = value;
  __syncthreads();
  const int first = (threadIdx.x & -team) / kWave;
  for (int i = 0; i < team / kWave; ++i) value = max(value, of_wave[first + i]);
  __syncthreads();
  return value;
}

template <class Shape>
GENAI_DEVICE uint8_t* scale_of(const TileJob<Shape>& job, int64_t band, int64_t block) {
  if (!job.bounds) return job.p.scale.at(band, block);
  int64_t group = 0;
  for (int64_t end = job.p.by_block.group_count + 1; end - group > 1;) {
    const int64_t middle = (group + end) / 2;
    if (job.bounds[middle] <= band) {
      group = middle;
    } else {
      end = middle;
    }
  }
  const int64_t start = job.bounds[group], size = job.bounds[group + 1] - start;
  return job.p.scale.data + (start * job.across + block * size + band - start) * sizeof(float);
}

template <class Shape, Dtype kType, bool kGated>
GENAI_KERNEL(Shape::kThreads, Shape::kWavesPerEu)
void quantize_tiles(TileJob<Shape> job) {
  constexpr int kVector = Shape::kVector, kLoads = Shape::kLoads;
  using Raw = Elements<kVector, kType>;
  const QuantizeProblem& p = job.p;
  const bool by_row = p.granularity == Granularity::row;
  const uint32_t teams = Shape::kThreads / job.team, member = threadIdx.x & (job.team - 1);
  const Place start = job.walk.at(member);
  let_the_next_kernel_start();

  for (int64_t first = int64_t(blockIdx.x) * teams; first < job.tiles; first += gridDim.x * teams) {
    const uint64_t tile = first + threadIdx.x / job.team;
    const int64_t band = tile / job.across, block = tile - band * job.across;
    const Place corner{band * job.height, block * job.walk.width};
    // A team past the last tile has no rows, but keeps in step with the others.
    const int64_t rows = min(job.height, p.rows - corner.row);
    int64_t read = min(job.walk.width, p.columns - corner.column);
    const int64_t written = by_row ? p.by_row.q_columns : read;
    if (by_row && rows > 0 && p.by_row.valid_rows.data) {
      const int64_t each = p.by_row.rows_per_matrix;
      if (band % each >= checked_count(p.by_row.valid_rows, band / each, each, job.clamp_flag)) {
        read = 0;
      }
    }

    float values[kLoads][kVector];
    const auto load = [&](Place& at) {
      Raw x[kLoads] = {}, up[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i, job.walk.advance(at)) {
        if (at.row >= rows || at.column >= read) continue;
        const int64_t offset = (corner.column + at.column) * size_of(kType);
        x[i] = Raw::load(p.x.row(corner.row + at.row) + offset);
        if (kGated) up[i] = Raw::load(p.by_row.up.row(corner.row + at.row) + offset);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
#pragma unroll
        for (int j = 0; j < kVector; ++j) {
          const float value = value_of(kType, x[i].get(j));
          values[i][j] = kGated ? silu(value) * value_of(kType, up[i].get(j)) : value;
        }
      }
    };

    // Both passes are one loop, so that the code of `load` is there once.
    uint32_t amax = 0;
    float factor = 0, reciprocal = 0;
    bool fits = false;
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      int batches = 0;
      for (Place next = start; next.row < rows; ++batches) {
        Place at = next;
        if (!fits) load(next);
#pragma unroll
        for (int i = 0; i < kLoads; ++i, job.walk.advance(at)) {
          if (pass == 0) amax = raise_amax(amax, values[i]);
          if (pass == 0 || at.row >= rows || at.column >= written) continue;
          const Place place{corner.row + at.row, corner.column + at.column};
          Packed<kVector, 1> codes{};
          if (at.column < read)
            codes = job.encoder.codes(values[i], amax, factor, reciprocal, place);
          codes.store(p.q.row(place.row) + place.column);
        }
        next = at;
      }
      if (pass == 1) break;
      fits = batches == 1;
      amax = largest_in_team<Shape>(amax, job.team);
      factor = job.encoder.factor(amax), reciprocal = 1 / factor;
    }
    if (member == 0 && rows > 0) {
      *reinterpret_cast<float*>(scale_of(job, band, block)) = p.rule.scale(factor);
    }
  }
}

// One wave for each group, and one for the rest.
template <class Shape>
GENAI_KERNEL(kWave, 1)
void find_bounds(Counts sizes, int64_t count, int64_t rows, int64_t* bounds, int32_t* clamp_flag) {
  for (int64_t group = blockIdx.x; group <= count; group += gridDim.x) {
    const int64_t start = start_of(sizes, false, group, rows);
    if (threadIdx.x > 0) continue;
    bounds[group] = start;
    if (group == count) {
      bounds[count + 1] = rows;
    } else {
      checked_span(sizes, false, group, start, rows, clamp_flag);
    }
  }
}

// Tiles of `height` by `width`, with `across` in each band.
template <class Shape>
void launch_tiles(const Queue& queue, const QuantizeProblem& p, const Encoder& encoder,
                  int64_t height, int64_t width, int64_t across) {
  int64_t* bounds = nullptr;
  if (p.granularity == Granularity::block && p.by_block.grouped) {
    const int64_t count = p.by_block.group_count;
    bounds = reinterpret_cast<int64_t*>(queue.allocate((count + 2) * sizeof(int64_t)));
    launch(queue, "group bounds", find_bounds<Shape>, {count + 1}, kWave, p.by_block.group_sizes,
           count, p.rows, bounds, queue.clamp_flag());
  }
  if (p.rows == 0 || across == 0) return;
  width = std::max<int64_t>(width, Shape::kVector);
  // Fewer than eight lanes would read less than a cache line together.
  const int64_t vectors = height * width / Shape::kVector;
  const int64_t wanted = std::max(ceil_div(vectors, Shape::kLoads), std::min<int64_t>(vectors, 8));
  const int team = std::bit_ceil<uint64_t>(std::min<int64_t>(wanted, Shape::kThreads));
  const TileJob<Shape> job{p,      encoder, {width, team},
                           height, across,  ceil_div(p.rows, height) * across,
                           team,   bounds,  queue.clamp_flag()};
  const bool gated = p.granularity == Granularity::row && p.by_row.up.data;
  with_float_dtype(p.x_dtype, [&]<Dtype kType>() {
    launch(queue, "quantize",
           gated ? quantize_tiles<Shape, kType, true> : quantize_tiles<Shape, kType, false>,
           {ceil_div(job.tiles, Shape::kThreads / team)}, Shape::kThreads, job);
  });
}

}  // namespace genai_ops::gpu
