// Takes a tile's sums from CK, in place of its stores, and gives them to our epilogue.
#pragma once

#include "ck_ops/epilogue.h"

namespace genai_ops::ck_ops {

// CK is told that rows of results are this far apart, so an offset holds a row and a column.
inline constexpr int kResultStride = 256;

// CK's loops are unrolled, so in the end the compiler knows `taken`, and every index below, at each
// call. Until then an array would have to stay in memory, where a vector need not.
template <class L, class Sum, bool kBlockScaled>
struct Results {
  static constexpr int kRuns = L::kRepeatM * L::kRunsInAStrip;

  GENAI_DEVICE explicit Results(const Task& its_task) : task(its_task) {}

  template <class Sums>
  GENAI_DEVICE void take(int offset, const Sums& sums) {
    if (taken == 0) begin(offset);
    const int down = (offset - origin) / kResultStride, along = (offset - origin) % kResultStride;
#pragma unroll
    for (int i = 0; i < L::kSumsAtOnce; ++i) run[along + i] = sums[i];
    taken += L::kSumsAtOnce;
    if (taken % L::kRun) return;
    const int index = down / L::kStripRows * L::kRunsInAStrip + down % L::kStripRows;
    columns.template write<Sum>(task, first_row + down, x_scale[index], run);
  }

  GENAI_DEVICE void begin(int offset) {
    origin = offset, first_row = unsigned(offset) / kResultStride;
    columns.read(task, unsigned(offset) % kResultStride, kBlockScaled);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) x_scale[i] = 1;
    if (kBlockScaled || !task.tile.x_scale.data) return;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int down = i / L::kRunsInAStrip * L::kStripRows + i % L::kRunsInAStrip;
      x_scale[i] = scale_of_row(task.tile.x_scale, first_row + down, task.tile.m);
    }
  }

  GENAI_DEVICE bool are_complete() const { return taken == kRuns * L::kRun; }

  const Task& task;
  int taken = 0, origin, first_row;
  Columns<L::kRun> columns;
  Vector<float, kRuns> x_scale;
  Vector<Sum, L::kRun> run;
};

}  // namespace genai_ops::ck_ops
