#include "cutlass_ops/hopper/gemm.h"

#include <bit>

#include "cutlass_ops/device.h"
#include "cutlass_ops/hopper/table.h"
#include "cutlass_ops/launch.h"
#include "gpu_ops/gemm/select.h"

namespace genai_ops::cutlass_ops {
namespace {

// A table's maps start as those of a tiny matrix. Its address is never read.
TensorMaps maps_of(const GroupedGemm& gemm, const Work& work, Box x, Box w, Box y, bool is_model) {
  const GemmGroup& whole = gemm.whole;
  const auto map = [&](const Matrix& matrix, int64_t rows, int64_t bytes, Box box) {
    return is_model ? tensor_map({whole.x.data, 16}, 1, 16, box)
                    : tensor_map(matrix, rows, bytes, box);
  };
  return {map(whole.x, whole.m, readable_bytes(gemm.x_dtype, whole.k, gemm), x),
          map(whole.w, whole.n, readable_bytes(gemm.w_dtype, whole.k, gemm), w),
          is_model || work.extent.has_y_map ? map(whole.y, whole.m, 2 * whole.n, y) : TensorMap{}};
}

}  // namespace

HopperLaunch plan_hopper_gemm(const gpu::Queue& queue, const Selection& selection,
                              const gpu::GemmShape& shape, const GroupedGemm& first, float factor,
                              int64_t units) {
  const auto& [name, family, tile, kernel, _] = *selection.instance;
  const int64_t tiles = gpu::tile_count(shape, tile);
  Work work{};
  work.whole.operands = first.whole, work.extent = extent_of(first.whole, first.y_dtype);
  work.x_scale_shift = std::countr_zero<uint64_t>(first.blocks.x_rows);
  work.epilogue = {factor, first.y_dtype, first.bias_dtype};
  work.split = split_into(queue, selection.slices, ceil_div(shape.most_k, tile.k), tiles,
                          tile.m * tile.n, tile.warps());
  // TMA would spend as long on filling the rest of a box with zeros as on loading it.
  Box x_box = tile.x_box(family);
  if (!shape.grouped && tile.cluster_n == 1) x_box.rows = std::min<int64_t>(x_box.rows, shape.m);
  work.x_box_rows = x_box.rows;
  if (!queue.explainer()) {
    work.whole.maps = maps_of(first, work, x_box, tile.w_box(family), tile.y_box(), shape.grouped);
  }

  Step step(name, tile.m, tile.n, tile.k, tiles * work.split.slices);
  step.k_slices = work.split.slices;
  // Only the device knows how many tiles uneven groups have.
  const int64_t blocks = shape.grouped ? units : std::min(units, step.blocks);
  return {work, step, selection.instance, blocks - blocks % tile.cluster()};
}

void HopperLaunch::run(const gpu::Queue& queue) const {
  const int cluster = instance->tile.cluster();
  launch(queue, step, instance->kernel, {blocks, 1, kHopperThreads, kHopperSharedBytes, cluster},
         work);
}

void hopper_gemm(const gpu::Queue& queue, const Selection& selection, const gpu::GemmShape& shape,
                 std::span<const GroupedGemm> parts, float factor, int64_t units,
                 const Coding& w_coding) {
  HopperLaunch planned = plan_hopper_gemm(queue, selection, shape, parts[0], factor, units);
  planned.work.w_coding = w_coding;
  if (shape.grouped) build_table(queue, parts, planned.work);
  planned.run(queue);
}

}  // namespace genai_ops::cutlass_ops
