// Hands a block its tiles. Each warp works them out for itself, and finds the same ones.
#pragma once

#include "cutlass_ops/hopper/instance.h"
#include "gpu_ops/platform.h"

namespace genai_ops::cutlass_ops {

inline constexpr uint32_t kNoGroup = UINT32_MAX;  // The one before the first.

// One tile of one group's results, over one slice of K. A cluster's last tile may lie wholly past
// the edge, and must still take its part in the loads.
struct Task {
  uint32_t group, tile, slice;
  uint32_t row, column;
  uint32_t first_step, steps;
};

// The clusters take the tasks of all groups in turn.
template <Tile kTile>
class Scheduler {
 public:
  GENAI_DEVICE explicit Scheduler(const Work& work)
      : work_(work),
        extent_(work.extent),
        index_(blockIdx.x / kTile.cluster()),
        end_(work.groups ? 0 : tiles_in(work.extent) * work.split.slices) {}

  // The whole warp must call it. Returns false after the last.
  GENAI_DEVICE bool next(Task& task) {
    if (index_ >= end_ && !find_group()) return false;
    const uint32_t slices = work_.split.slices, rank = blockIdx.x % kTile.cluster();
    const uint32_t tile = (index_ - start_) / slices;
    const auto [down, across] = place_of(tile, bands(extent_), strips(extent_), kPanel);
    task.group = group_, task.tile = tile * kTile.cluster() + rank;
    task.slice = index_ - start_ - tile * slices;
    task.row = down * kRows + rank % kTile.cluster_m * kTile.m;
    task.column = across * kColumns + rank % kTile.cluster_n * kTile.n;
    task.first_step = task.slice * work_.split.steps;
    task.steps = min((extent_.k + kTile.k - 1) / kTile.k - task.first_step, work_.split.steps);
    index_ += gridDim.x / kTile.cluster();
    return true;
  }

  // Those of the last task's group.
  GENAI_DEVICE const Extent& extent() const { return extent_; }
  GENAI_DEVICE const Group& group() const {
    return work_.groups ? work_.groups[group_] : work_.whole;
  }

 private:
  static constexpr uint32_t kRows = kTile.m * kTile.cluster_m, kColumns = kTile.n * kTile.cluster_n;
  static constexpr uint32_t kPanel = 2048 / kRows;

  GENAI_DEVICE static uint32_t bands(Extent e) { return (e.m + kRows - 1) / kRows; }
  GENAI_DEVICE static uint32_t strips(Extent e) { return (e.n + kColumns - 1) / kColumns; }
  GENAI_DEVICE static uint32_t tiles_in(Extent e) { return bands(e) * strips(e); }

  // Each lane looks at one of the groups that follow.
  GENAI_DEVICE bool find_group() {
    const uint32_t lane = threadIdx.x % gpu::kWave;
    for (uint32_t first = group_ + 1; first < work_.group_count; first += gpu::kWave) {
      const Extent own = first + lane < work_.group_count ? work_.extents[first + lane] : Extent{};
      uint32_t end = tiles_in(own);
#pragma unroll
      for (uint32_t back = 1; back < gpu::kWave; back *= 2) {
        const uint32_t before = __shfl_up_sync(~0u, end, back);
        if (lane >= back) end += before;
      }
      end += end_;
      const int passed = __popc(__ballot_sync(~0u, end <= index_));
      end_ = gpu::from_lane(end, min(passed, gpu::kWave - 1));
      if (passed == gpu::kWave) continue;
      group_ = first + passed, extent_ = work_.extents[group_];
      start_ = end_ - tiles_in(extent_);
      return true;
    }
    return false;
  }

  const Work& work_;
  Extent extent_;
  uint32_t index_, end_, start_ = 0, group_ = kNoGroup;
};

}  // namespace genai_ops::cutlass_ops
