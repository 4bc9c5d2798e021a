#include "ck_ops/table.h"

#include <vector>

#include "gpu_ops/batch.h"
#include "gpu_ops/moe/sort_pairs.h"

namespace genai_ops::ck_ops {
namespace {

using gpu::kWave;

// The wave writes a group's bands, and empty ones after them, up to `count`. Groups have a scale
// for each row.
GENAI_DEVICE void write_bands(const GemmGroup& group, int64_t rows, GemmGroup* bands,
                              int64_t count) {
  for (int64_t i = threadIdx.x; i < count; i += kWave) {
    GemmGroup band = band_of(group, i * rows, rows, 0);
    if (band.m < 0 || band.k == 0) band.m = 0;
    bands[i] = band;
  }
}

// The same, for `across` tiles side by side.
GENAI_DEVICE void write_tiles(const GroupedGemm& gemm, const GemmGroup& group, int64_t rows,
                              int64_t columns, GemmGroup* tiles, int64_t across) {
  const int64_t down = ceil_div(group.m, rows);
  for (int64_t i = threadIdx.x; i < down * across; i += kWave) {
    GemmGroup tile = band_of(group, i % down * rows, rows, 0);
    const int64_t column = i / down * columns;
    tile.n = std::clamp<int64_t>(group.n - column, 0, columns);
    tile.w.data = tile.w.row(column), tile.w_scale.data = tile.w_scale.at(column);
    tile.y.data += column * size_of(gemm.y_dtype);
    GroupedGemm::advance(tile.bias, column * size_of(gemm.bias_dtype));
    tiles[i] = tile;
  }
}

// The first entry of a group that starts at `start` on the grouping's axis. It leaves room for
// every group, with no need to know the others' sizes.
constexpr int64_t first_entry(const GroupedGemm& gemm, int64_t rows, int64_t columns, int64_t group,
                              int64_t start) {
  const GroupAxis axis = gemm.grouping.axis;
  if (axis == GroupAxis::m) return gpu::first_band(group, start, rows);
  return (axis == GroupAxis::n ? start / columns + group : group) * ceil_div(gemm.whole.m, rows);
}

// One wave for each group.
GENAI_KERNEL(kWave, 1)
void grouping_kernel(GroupedGemm gemm, int64_t rows, int64_t columns, GemmGroup* table,
                     int32_t* clamp_flag) {
  for (int64_t index = blockIdx.x; index < gemm.grouping.count; index += gridDim.x) {
    const Span span = gpu::span_of(gemm, index, clamp_flag);
    const GemmGroup group = gpu::staged_group(gemm, index, span);
    const int64_t end = index + 1 < gemm.grouping.count ? span.start + span.size : gemm.total();
    const int64_t first = first_entry(gemm, rows, columns, index, span.start);
    const int64_t count = first_entry(gemm, rows, columns, index + 1, end) - first;
    if (gemm.grouping.axis == GroupAxis::n) {
      write_tiles(gemm, group, rows, columns, table + first, count / ceil_div(group.m, rows));
    } else {
      write_bands(group, rows, table + first, count);
    }
  }
}

struct Listed {
  GemmGroup group;
  int64_t first_band;
};

GENAI_KERNEL(kWave, 1) void list_kernel(gpu::Batch<Listed> batch, int64_t rows, GemmGroup* table) {
  const auto& [group, first] = batch.items[blockIdx.x];
  write_bands(group, rows, table + first, ceil_div(group.m, rows));
}

struct ExpertTables {
  GENAI_DEVICE void write(int64_t expert, Span span) const {
    for (int i = 0; i < count; ++i) {
      const auto& [gemm, rows, bands] = each[i];
      const Span own = gpu::bands_of(gemm, expert, span, rows);
      write_bands(gemm.group(expert, span), rows, bands + own.start, own.size);
    }
  }

  ExpertTable each[gpu::kMostProjections];
  int32_t count;
};

}  // namespace

int64_t table_size(const GroupedGemm& experts, int64_t rows) {
  return gpu::first_band(experts.grouping.count, experts.total(), rows);
}

void sort_and_write_tables(const gpu::Queue& queue, const gpu::SortWork& work,
                           std::span<const ExpertTable> tables) {
  const int32_t count = tables.size();
  gpu::sort_pairs(queue, work, ExpertTables{{tables[0], tables[count > 1], tables.back()}, count});
}

Table build_table(const gpu::Queue& queue, const GroupedGemm& gemm, int64_t rows, int64_t columns) {
  const int64_t size = first_entry(gemm, rows, columns, gemm.grouping.count, gemm.total());
  GemmGroup* const table = queue.allocate_array<GemmGroup>(size);
  gpu::launch(queue, "group table", grouping_kernel, {gemm.grouping.count}, kWave, gemm, rows,
              columns, table, queue.clamp_flag());
  return {table, size};
}

Table build_table(const gpu::Queue& queue, std::span<const GroupedGemm> parts, int64_t rows) {
  std::vector<Listed> list;
  int64_t size = 0;
  for (const GroupedGemm& part : parts) {
    list.push_back({part.whole, size});
    size += ceil_div(part.whole.m, rows);
  }
  GemmGroup* const table = queue.allocate_array<GemmGroup>(size);
  gpu::in_batches<Listed>(list, [&](const auto& batch, int64_t, int64_t count) {
    gpu::launch(queue, "group table", list_kernel, {count}, kWave, batch, rows, table);
  });
  return {table, size};
}

}  // namespace genai_ops::ck_ops
