#include "cutlass_ops/portable/gemm.h"

#include "cutlass_ops/launch.h"

namespace genai_ops::cutlass_ops {

void portable_gemm(const gpu::Queue& queue, const PortableRow& row, const GroupedGemm& gemm,
                   float factor, int64_t slices, int64_t most_blocks) {
  const Tiling& tiling = row.tiling;
  const Grouping& grouping = gemm.grouping;
  // Of an average group. The blocks of a larger one take several tiles each.
  const int64_t m = ceil_div(gemm.whole.m, grouping.axis == GroupAxis::m ? grouping.count : 1);
  const int64_t n = ceil_div(gemm.whole.n, grouping.axis == GroupAxis::n ? grouping.count : 1);
  const int64_t tiles = ceil_div(m, tiling.m()) * ceil_div(n, tiling.n());
  const int depth = tiling.k(gemm.w_dtype);
  const SplitK split = split_into(queue, slices, ceil_div(gemm.whole.k, depth), tiles,
                                  tiling.m() * tiling.n(), tiling.warps_m * tiling.warps_n);

  int64_t x = std::min<int64_t>(tiles * split.slices, 1 << 20);
  int64_t y = std::min<int64_t>(grouping.count, 65535);
  // Every block then takes a share of each group, however uneven they are.
  if (most_blocks) x = std::min(x, most_blocks), y = std::min(y, most_blocks / x);
  Step step(row.name, tiling.m(), tiling.n(), depth, x * y);
  step.k_slices = split.slices;
  const int bytes =
      tiling.stages * tiling.stage_bytes(gemm.x_dtype, gemm.w_dtype, gemm.blocks.depth);
  launch(queue, step, row.kernel(gemm), {x, y, tiling.threads(), bytes},
         PortableWork{gemm, factor, split, queue.clamp_flag()});
}

}  // namespace genai_ops::cutlass_ops
