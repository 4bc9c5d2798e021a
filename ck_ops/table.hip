#include "ck_ops/table.h"

#include "ck_ops/ck_compat.h"
#include "gpu_ops/batch.h"
#include "gpu_ops/wave.h"

namespace genai_ops::ck_ops {
namespace {

using compat::TableEntry;
using gpu::kWave;

// The table has bands of `across` entries. This is the first band of a group whose rows would start
// at `row`, were all stacked. It leaves room for every group, with no need to know the others'
// sizes.
constexpr int64_t first_band(const Cutter& cutter, int64_t group, int64_t row) {
  return row / cutter.rows + group;
}

constexpr int64_t band_count(const Cutter& cutter) {
  const SplitGemm& gemm = cutter.gemm;
  const int64_t count = gemm.split.count;
  return first_band(cutter, count, gemm.whole.m * (gemm.split.cut == Cut::rows ? 1 : count));
}

// One wave for each group.
GENAI_KERNEL(kWave, 1) void split_kernel(Cutter cutter, TableEntry* table, int32_t* clamp_flag) {
  const SplitGemm& gemm = cutter.gemm;
  for (int64_t index = blockIdx.x; index < gemm.split.count; index += gridDim.x) {
    const Span span = gpu::span_of(gemm, index, clamp_flag);
    const GemmGroup group = gpu::staged_group(gemm, index, span);
    const Span rows = gemm.split.cut == Cut::rows ? span : Span{index * gemm.whole.m, gemm.whole.m};
    const int64_t first = first_band(cutter, index, rows.start), across = cutter.across();
    const int64_t end = index + 1 < gemm.split.count
                            ? first_band(cutter, index + 1, rows.start + rows.size)
                            : band_count(cutter);
    for (int64_t i = threadIdx.x; i < (end - first) * across; i += kWave) {
      table[first * across + i] = compat::table_entry(
          cutter.piece(group, i / across * cutter.rows, i % across * cutter.columns));
    }
  }
}

using Batch = gpu::Batch<Piece>;

GENAI_KERNEL(kWave, 1) void list_kernel(Batch batch, TableEntry* table) {
  if (threadIdx.x == 0) table[blockIdx.x] = compat::table_entry(batch.items[blockIdx.x]);
}

TableEntry* allocate(const gpu::Queue& queue, int64_t size) {
  if (size > INT32_MAX) throw std::length_error("the problem has over 2^31 groups");
  return reinterpret_cast<TableEntry*>(queue.allocate(size * sizeof(TableEntry)));
}

}  // namespace

Table build_table(const gpu::Queue& queue, const Cutter& cutter) {
  const int64_t size = band_count(cutter) * cutter.across();
  TableEntry* const table = allocate(queue, size);
  gpu::launch(queue, split_kernel, {cutter.gemm.split.count}, kWave, cutter, table,
              queue.clamp_flag());
  return {table, int32_t(size)};
}

Table build_table(const gpu::Queue& queue, std::span<const Piece> pieces) {
  TableEntry* const table = allocate(queue, pieces.size());
  gpu::in_batches(pieces, [&](const Batch& batch, int64_t first, int64_t count) {
    gpu::launch(queue, list_kernel, {count}, kWave, batch, table + first);
  });
  return {table, int32_t(pieces.size())};
}

}  // namespace genai_ops::ck_ops
