// The portable kernel: cp.async keeps several stages of K on their way while the warps multiply
// one.
#pragma once

#include "cutlass_ops/portable/warp.h"
#include "cutlass_ops/split_k.h"
#include "gpu_ops/dependents.h"
#include "gpu_ops/wave.h"

namespace genai_ops::cutlass_ops {

template <Tiling kT, Dtype kXType, Dtype kWType, bool kBlockScaled>
GENAI_DEVICE void run_tile(const PortableWork& work, const GemmGroup& group, int64_t index) {
  using Warp = WarpTile<kT, kXType, kWType, kBlockScaled>;
  using Layout = typename Warp::Layout;
  extern __shared__ __align__(128) uint8_t stages[];
  const int64_t tile = index / work.split.slices;
  const uint32_t slice = index - tile * work.split.slices, first_step = slice * work.split.steps;
  const uint32_t steps =
      min(uint32_t(ceil_div(group.k, Layout::kDepth)) - first_step, work.split.steps);
  const auto [down, across] =
      place_of<int64_t>(tile, ceil_div(group.m, kT.m()), ceil_div(group.n, kT.n()), 2048 / kT.m());
  const int64_t row = down * kT.m(), column = across * kT.n();

  StageLoader<kT, kXType, kWType, kBlockScaled> loader(group, work.gemm.blocks, row, column,
                                                       first_step);
  // Every step commits a group, even an empty one, so that a fixed count of them is ahead.
  const auto load = [&](uint32_t step, uint32_t stage) {
    if (step < steps) loader.load(shared_address(stages) + stage, first_step + step);
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kT.stages - 1; ++step) load(step, step * Layout::kBytes);

  const bool has_results = Warp::along_k() == 0 && row + Warp::first_row() < group.m &&
                           column + Warp::first_column() < group.n;
  const Slices<Warp::kSums, typename Warp::Sum> slices(
      work.split, tile * (kT.warps_m * kT.warps_n) + Warp::place());
  if (has_results) slices.claim();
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
  if (has_results && slices.add(warp.flat(), slice)) {
    warp.store(group, {work.factor, work.gemm.y_dtype, work.gemm.bias_dtype}, row, column);
  }
}

// Each row of blocks takes a group, and loops over its tiles. nvcc takes no structure as a kernel's
// template argument, so `T::kValue` is the Tiling.
template <class T, Dtype kXType, Dtype kWType, bool kBlockScaled>
__global__ __launch_bounds__(T::kValue.resident_threads,
                             1) void portable_kernel(const __grid_constant__ PortableWork work) {
  constexpr Tiling kT = T::kValue;
  const GroupedGemm& gemm = work.gemm;
  __shared__ GemmGroup group;  // It would take 32 registers.
  gpu::wait_for_earlier_kernels();
  gpu::let_the_next_kernel_start();
  for (int64_t index = blockIdx.y; index < gemm.grouping.count; index += gridDim.y) {
    if (threadIdx.x < gpu::kWave) {
      const Span span = gpu::span_of(gemm, index, work.clamp_flag);
      if (threadIdx.x == 0) group = gpu::staged_group(gemm, index, span);
    }
    __syncthreads();
    const int64_t tiles = group.k ? ceil_div(group.m, kT.m()) * ceil_div(group.n, kT.n()) : 0;
    for (int64_t task = blockIdx.x; task < tiles * work.split.slices; task += gridDim.x) {
      run_tile<kT, kXType, kWType, kBlockScaled>(work, group, task);
      __syncthreads();
    }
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
