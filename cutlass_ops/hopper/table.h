// Makes the table of a grouped GEMM. A kernel writes it, so that no call copies from the host or
// waits for the device, and a captured graph follows new group sizes.
#pragma once

#include <span>

#include "cutlass_ops/hopper/work.h"
#include "gpu_ops/gemm/staging.h"
#include "gpu_ops/moe/moe.h"

namespace genai_ops::cutlass_ops {

// The bytes of each row of an operand that TMA may read, in a staged GEMM.
constexpr int64_t readable_bytes(Dtype dtype, int64_t k, const GroupedGemm& gemm) {
  return bytes_of(dtype, round_up(k, gpu::depth_unit({gemm.x_dtype, gemm.w_dtype, {}, false})));
}

// Sets the Work's table. Each group's tensor maps are those of `work.whole` with the group's own
// matrices. A Grouping's sizes are clamped, and that is flagged.
void build_table(const gpu::Queue& queue, std::span<const GroupedGemm> parts, Work& work);

// What a kernel needs to write the entries of one GEMM's groups. Of a list, only the types count.
struct TableJob {
  TensorMaps models;
  GroupedGemm gemm;
  Group* groups;
  Extent* extents;
};

// Gives the Work a table that is still to be written, with an entry for each group of each part.
std::vector<TableJob> allocate_table(const gpu::Queue& queue, std::span<const GroupedGemm> parts,
                                     Work& work);
void sort_and_write_tables(const gpu::Queue& queue, const gpu::SortWork& work,
                           std::span<const TableJob> jobs);

}  // namespace genai_ops::cutlass_ops
