// Takes a tile's sums from CK, in place of its stores, and gives them to our epilogue.
#pragma once

#include <utility>

#include "ck_ops/epilogue.h"

namespace genai_ops::ck_ops {

// CK is told that rows of results are this far apart, so an offset holds a row and a column.
inline constexpr int kResultStride = 256;

// CK's loops are unrolled, so in the end the compiler knows every index into the sums, and keeps
// them in registers. They lie apart from the rest, which it must resolve first.
template <class L, class Sum>
struct Results {
  static constexpr int kRuns = L::kRepeatM * L::kRunsInAStrip;
  using Sums = Sum[kRuns][L::kRun];

  // The optimizer meets a copy of this for each call, so it does little.
  template <class Some>
  GENAI_DEVICE void take(int offset, const Some& some) {
    if (taken == 0) origin = offset;
    const unsigned down = unsigned(offset - origin) / kResultStride;
    const unsigned along = unsigned(offset - origin) % kResultStride;
    Sum* const run = sums[down / L::kStripRows * L::kRunsInAStrip + down % L::kStripRows];
#pragma unroll
    for (int i = 0; i < L::kSumsAtOnce; ++i) run[along + i] = some[i];
    taken += L::kSumsAtOnce;
  }

  GENAI_DEVICE bool are_complete() const { return taken == kRuns * L::kRun; }

  GENAI_DEVICE int row_of(int run) const {
    return unsigned(origin) / kResultStride + run / L::kRunsInAStrip * L::kStripRows +
           run % L::kRunsInAStrip;
  }

  GENAI_DEVICE void write(const Task& task, bool block_scaled) const {
    Columns<L::kRun> columns;
    columns.read(task, unsigned(origin) % kResultStride, block_scaled);
    float x_scale[kRuns];
    unrolled<kRuns>([&](int i) { x_scale[i] = 1; });
    if (!block_scaled && task.tile.x_scale.data) {
      const GemmGroup& tile = task.tile;
      unrolled<kRuns>([&](int i) { x_scale[i] = scale_of_row(tile.x_scale, row_of(i), tile.m); });
    }
    write_runs(task, columns, x_scale, std::make_integer_sequence<int, kRuns>());
  }

  template <int... kIndices>
  GENAI_DEVICE void write_runs(const Task& task, const Columns<L::kRun>& columns,
                               const float* x_scale,
                               std::integer_sequence<int, kIndices...>) const {
    (columns.write(task, row_of(kIndices), x_scale[kIndices], sums[kIndices]), ...);
  }

  Sums& sums;
  int taken = 0, origin = 0;
};

}  // namespace genai_ops::ck_ops
