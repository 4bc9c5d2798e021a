#include "ck_ops/reduce.h"

#include "ck_ops/epilogue.h"

namespace genai_ops::ck_ops {
namespace {

constexpr int kMostThreads = 1024, kRun = 4, kAhead = 4;

// A block for each tile. The workspace has room to read a whole run at the end of any row.
template <class Sum>
GENAI_KERNEL(kMostThreads, 1)
void reduce_kernel(Work work) {
  Task task;
  if (!find_tile(work, work.tiles.value, task)) return;
  const GemmGroup& tile = task.tile;
  const uint32_t runs = (uint32_t(tile.n) + kRun - 1) / kRun;
  // Slices past the end of a shallower group were never written.
  const uint32_t slices = (uint32_t(tile.k) - 1) / work.slice_k + 1;
  for (uint32_t i = threadIdx.x; i < uint32_t(tile.m) * runs; i += blockDim.x) {
    const int row = i / runs, column = i % runs * kRun;
    const bool has_x_scale = !work.block_scaled && tile.x_scale.data;
    const float x_scale = has_x_scale ? scale_of_row(tile.x_scale, row, tile.m) : 1;
    Columns<kRun> columns;
    columns.read(task, column, work.block_scaled);
    Sum total[kRun] = {};
    for (uint32_t first = 0; first < slices; first += kAhead) {
      Vector<Sum, kRun> sums[kAhead];
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        const Matrix slice = partial_sums_of(work, task.index, std::min(first + j, slices - 1));
        sums[j] = load<Vector<Sum, kRun>>(slice.row(row) + column * sizeof(Sum));
      }
#pragma unroll
      for (int j = 0; j < kAhead * kRun; ++j) {
        if (first + j / kRun >= slices) continue;
        total[j % kRun] = wrapping_sum<Sum>(total[j % kRun], sums[j / kRun][j % kRun]);
      }
    }
    columns.write(task, row, x_scale, total);
  }
}

}  // namespace

void reduce_slices(const gpu::Queue& queue, const Work& work) {
  if (queue.explains("reduce split K")) return;
  const int64_t runs = work.rows * ceil_div(work.columns, kRun);
  launch_blocks(work.x_dtype == Dtype::i8 ? reduce_kernel<int32_t> : reduce_kernel<float>, work,
                work.tiles.value, std::min<int64_t>(round_up(runs, gpu::kWave), kMostThreads),
                queue.stream());
}

}  // namespace genai_ops::ck_ops
