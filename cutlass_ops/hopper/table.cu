#include "cutlass_ops/hopper/table.h"

#include <vector>

#include "cutlass_ops/async_copy.h"
#include "cutlass_ops/launch.h"
#include "gpu_ops/batch.h"
#include "gpu_ops/dependents.h"
#include "gpu_ops/moe/sort_pairs.h"

namespace genai_ops::cutlass_ops {
namespace {

using gpu::kWave;

struct Job : TableJob {
  int32_t* clamp_flag;
};

struct ListJob {
  Job job;
  gpu::Batch<GemmGroup> batch;
};

// The whole warp must call it.
GENAI_DEVICE void write_map(TensorMap& to, const TensorMap& model, const Matrix& matrix,
                            uint32_t rows, uint32_t bytes) {
  __shared__ __align__(128) TensorMap map;
  if (threadIdx.x < std::size(map.words)) map.words[threadIdx.x] = model.words[threadIdx.x];
  __syncwarp();
#define GENAI_REPLACE(field, bits, rest, ...)                                            \
  asm volatile("tensormap.replace.tile." field ".shared::cta.b1024." bits " [%0], " rest \
               ";" ::"r"(shared_address(&map)),                                          \
               __VA_ARGS__                                                               \
               : "memory")
  if (threadIdx.x == 0) {
    // Before CUDA 12.5 the instruction counts strides in units of 16 bytes.
    const uint64_t stride = matrix.row_bytes >> (CUDART_VERSION < 12050 ? 4 : 0);
    GENAI_REPLACE("global_address", "b64", "%1", "l"(matrix.data));
    GENAI_REPLACE("global_dim", "b32", "0, %1", "r"(bytes));
    GENAI_REPLACE("global_dim", "b32", "1, %1", "r"(rows));
    GENAI_REPLACE("global_stride", "b64", "0, %1", "l"(stride));
  }
#undef GENAI_REPLACE
  __syncwarp();
  asm volatile(
      "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
      " [%0], [%1], 128;" ::"l"(&to),
      "r"(shared_address(&map))
      : "memory");
  __syncwarp();
}

GENAI_DEVICE void enter(const TableJob& job, int64_t index, const GemmGroup& group) {
  const GroupedGemm& gemm = job.gemm;
  const Extent extent = extent_of(group, gemm.y_dtype);
  Group& entry = job.groups[index];
  if (threadIdx.x == 0) job.extents[index] = extent, entry.operands = group;
  if (extent.m == 0) return;
  write_map(entry.maps.x, job.models.x, group.x, group.m,
            readable_bytes(gemm.x_dtype, group.k, gemm));
  write_map(entry.maps.w, job.models.w, group.w, group.n,
            readable_bytes(gemm.w_dtype, group.k, gemm));
  if (extent.has_y_map) write_map(entry.maps.y, job.models.y, group.y, group.m, 2 * group.n);
}

// One warp for each group.
GENAI_KERNEL(kWave, 1) void grouping_kernel(const __grid_constant__ Job job) {
  gpu::wait_for_earlier_kernels();
  gpu::let_the_next_kernel_start();
  const Span span = gpu::span_of(job.gemm, blockIdx.x, job.clamp_flag);
  enter(job, blockIdx.x, gpu::staged_group(job.gemm, blockIdx.x, span));
}

GENAI_KERNEL(kWave, 1) void list_kernel(const __grid_constant__ ListJob list) {
  gpu::wait_for_earlier_kernels();
  gpu::let_the_next_kernel_start();
  enter(list.job, blockIdx.x, list.batch.items[blockIdx.x]);
}

struct ExpertTables {
  GENAI_DEVICE void write(int64_t expert, Span span) const {
    for (int i = 0; i < count; ++i) enter(jobs[i], expert, jobs[i].gemm.group(expert, span));
  }

  TableJob jobs[gpu::kMostProjections];
  int32_t count;
};

}  // namespace

std::vector<TableJob> allocate_table(const gpu::Queue& queue, std::span<const GroupedGemm> parts,
                                     Work& work) {
  const int64_t each = parts[0].grouping.count, count = parts.size() * each;
  uint8_t* const memory = queue.allocate(128 + count * (sizeof(Group) + sizeof(Extent)));
  Group* const groups = reinterpret_cast<Group*>(memory + -uintptr_t(memory) % 128);
  Extent* const extents = reinterpret_cast<Extent*>(groups + count);
  work.groups = groups, work.extents = extents, work.group_count = count;
  std::vector<TableJob> jobs;
  for (size_t i = 0; i < parts.size(); ++i) {
    jobs.push_back({work.whole.maps, parts[i], groups + i * each, extents + i * each});
  }
  return jobs;
}

void sort_and_write_tables(const gpu::Queue& queue, const gpu::SortWork& work,
                           std::span<const TableJob> jobs) {
  const int32_t count = jobs.size();
  gpu::sort_pairs(queue, work, ExpertTables{{jobs[0], jobs[count > 1], jobs.back()}, count});
}

void build_table(const gpu::Queue& queue, std::span<const GroupedGemm> parts, Work& work) {
  const Job job{allocate_table(queue, parts, work)[0], queue.clamp_flag()};
  if (parts.size() == 1) {
    return launch(queue, "group table", grouping_kernel, {work.group_count, 1, kWave, 0}, job);
  }
  std::vector<GemmGroup> list;
  for (const GroupedGemm& part : parts) list.push_back(part.whole);
  gpu::in_batches<GemmGroup>(list, [&](const auto& batch, int64_t first, int64_t size) {
    ListJob own{job, batch};
    own.job.groups += first, own.job.extents += first;
    launch(queue, "group table", list_kernel, {size, 1, kWave, 0}, own);
  });
}

}  // namespace genai_ops::cutlass_ops
