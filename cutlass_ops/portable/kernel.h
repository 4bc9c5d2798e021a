// The portable kernel: cp.async keeps several stages of K on their way while the warps multiply
// one.
#pragma once

#include "cutlass_ops/portable/warp.h"
#include "cutlass_ops/split_k.h"
#include "gpu_ops/dependents.h"
#include "gpu_ops/wave.h"

namespace genai_ops::cutlass_ops {

// One tile of one group's results, over one slice of K. It lies in shared memory, since the main
// loop has no registers to spare.
struct PortableTask {
  GemmGroup group;
  int64_t row, column;
  uint32_t tile, slice, first_step, steps;  // There are no steps after the last task.
  int64_t next_group, next_number;
};

// Each row of blocks takes a group, and they take its tasks in turn. One whole warp must call it.
template <Tiling kT, int kDepth>
GENAI_DEVICE void find_task(const PortableWork& work, PortableTask& task, bool is_first) {
  const GroupedGemm& gemm = work.gemm;
  const SplitK& split = work.split;
  int64_t index = is_first ? blockIdx.y : task.next_group;
  int64_t number = is_first ? blockIdx.x : task.next_number;
  __syncwarp();
  for (; index < gemm.grouping.count; index += gridDim.y, number = blockIdx.x) {
    const Span span = gpu::span_of(gemm, index, work.clamp_flag);
    const GemmGroup group = gpu::staged_group(gemm, index, span);
    const int64_t bands = ceil_div(group.m, kT.m()), strips = ceil_div(group.n, kT.n());
    const int64_t count = group.k ? bands * strips * split.slices : 0;
    if (number >= count) continue;
    if (threadIdx.x > 0) return;
    const int64_t tile = number / split.slices;
    const uint32_t slice = number - tile * split.slices, first_step = slice * split.steps;
    const uint32_t steps = min(uint32_t(ceil_div(group.k, kDepth)) - first_step, split.steps);
    const auto [down, across] = place_of<int64_t>(tile, bands, strips, 2048 / kT.m());
    number += gridDim.x;
    if (number >= count) index += gridDim.y, number = blockIdx.x;
    task = {group,      down * kT.m(), across * kT.n(), uint32_t(tile), slice,
            first_step, steps,         index,           number};
    return;
  }
  if (threadIdx.x == 0) task.steps = 0;
}

template <Tiling kT, Dtype kXType, Dtype kWType, bool kBlockScaled>
GENAI_DEVICE void run_task(const PortableWork& work, const PortableTask& task) {
  using Warp = WarpTile<kT, kXType, kWType, kBlockScaled>;
  using Layout = typename Warp::Layout;
  extern __shared__ __align__(128) uint8_t stages[];
  const uint32_t first_step = task.first_step, steps = task.steps;
  StageLoader<kT, kXType, kWType, kBlockScaled> loader(task.group, work.gemm.blocks, task.row,
                                                       task.column, first_step);
  // Every step commits a group, even an empty one, so that a fixed count of them is ahead.
  const auto load = [&](uint32_t step, uint32_t stage) {
    if (step < steps) loader.load(shared_address(stages) + stage, first_step + step);
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kT.stages - 1; ++step) load(step, step * Layout::kBytes);

  const bool has_results = Warp::along_k() == 0 && task.row + Warp::first_row() < task.group.m &&
                           task.column + Warp::first_column() < task.group.n;
  const auto slices = [&] {
    const uint32_t share = task.tile * (kT.warps_m * kT.warps_n) + Warp::place();
    return Slices<Warp::kSums, typename Warp::Sum>(work.split, share);
  };
  if (has_results) slices().claim();
  Warp warp;
  constexpr uint32_t kLast = (kT.stages - 1) * Layout::kBytes;
#pragma unroll 1
  for (uint32_t step = 0, stage = 0, spent = kLast; step < steps; ++step) {
    wait_for_copies<kT.stages - 2>();
    __syncthreads();
    load(step + kT.stages - 1, spent);
    warp.add_step(stages + stage);
    spent = stage, stage = stage == kLast ? 0 : stage + Layout::kBytes;
  }
  if constexpr (kT.warps_k > 1) {
    __syncthreads();
    warp.add_across_warps(stages);
  }
  if (has_results && slices().add(warp.flat(), task.slice)) {
    const Epilogue epilogue{work.factor, work.gemm.y_dtype, work.gemm.bias_dtype};
    warp.store(task.group, epilogue, task.row, task.column);
  }
}

// nvcc takes no structure as a kernel's template argument, so `T::kValue` is the Tiling.
template <class T, Dtype kXType, Dtype kWType, bool kBlockScaled>
__global__ __launch_bounds__(T::kValue.resident_threads,
                             1) void portable_kernel(const __grid_constant__ PortableWork work) {
  constexpr Tiling kT = T::kValue;
  __shared__ PortableTask task;
  gpu::wait_for_earlier_kernels();
  gpu::let_the_next_kernel_start();
  for (bool is_first = true;; is_first = false) {
    if (threadIdx.x < gpu::kWave) find_task<kT, kT.k(kWType)>(work, task, is_first);
    __syncthreads();
    if (task.steps == 0) return;
    run_task<kT, kXType, kWType, kBlockScaled>(work, task);
    __syncthreads();
  }
}

template <class T>
PortableKernel kernel_for(const GroupedGemm& gemm) {
  constexpr Dtype kFp8 = Dtype::e4m3fn, kBf16 = Dtype::bf16, kF16 = Dtype::f16, kInt8 = Dtype::i8;
  if constexpr (T::kValue.has_room()) {
    if (gemm.blocks.depth) {
      return gemm.x_dtype == kFp8 ? portable_kernel<T, kFp8, kFp8, true>
                                  : portable_kernel<T, kBf16, kBf16, true>;
    }
  }
  if (gemm.x_dtype != gemm.w_dtype) return portable_kernel<T, kBf16, kFp8, false>;
  if (gemm.x_dtype == kFp8) return portable_kernel<T, kFp8, kFp8, false>;
  if (gemm.x_dtype == kInt8) return portable_kernel<T, kInt8, kInt8, false>;
  return gemm.x_dtype == kF16 ? portable_kernel<T, kF16, kF16, false>
                              : portable_kernel<T, kBf16, kBf16, false>;
}

}  // namespace genai_ops::cutlass_ops
