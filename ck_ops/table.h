// The bands of a grouped GEMM: each group's rows, cut into tiles' heights. Kernels write the table,
// so that no call copies from the host or waits for the device, and a captured graph follows new
// group sizes.
#pragma once

#include <span>

#include "ck_ops/work.h"
#include "gpu_ops/gemm/copies.h"
#include "gpu_ops/moe/moe.h"

namespace genai_ops::ck_ops {

struct Table {
  const GemmGroup* bands;  // Some may have no rows.
  int64_t size;
};

// For the groups of a Grouping. Clamps their sizes, and flags that. Only the device knows how wide
// groups along N are, so each of their bands is one tile, of up to `columns`.
Table build_table(const gpu::Queue& queue, const GroupedGemm& gemm, int64_t rows, int64_t columns);
// For a list.
Table build_table(const gpu::Queue& queue, std::span<const GroupedGemm> parts, int64_t rows);

// Room for the bands of one projection of a mixture of experts.
struct ExpertTable {
  GroupedGemm gemm;
  int64_t rows;
  GemmGroup* bands;
};

int64_t table_size(const GroupedGemm& experts, int64_t rows);
void sort_and_write_tables(const gpu::Queue& queue, const gpu::SortWork& work,
                           std::span<const ExpertTable> tables);

}  // namespace genai_ops::ck_ops
