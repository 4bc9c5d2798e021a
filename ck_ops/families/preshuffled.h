// Preshuffled weights, which go straight to registers and not through LDS.
#pragma once

#include "ck_ops/ck_compat.h"

namespace genai_ops::ck_ops::compat {

// CK would work out the weight's end from a whole K, and so read past it from a later slice.
struct Operand {
  const uint8_t* data;
  ck::index_t bytes;
  mutable bool is_hooked = false;
};

}  // namespace genai_ops::ck_ops::compat

namespace ck {

GENAI_CK_HOOK(const f8_t) {
  const auto& operand = *reinterpret_cast<const genai_ops::ck_ops::compat::Operand*>(object);
  operand.is_hooked = true;
  return DynamicBuffer<kSpace, const f8_t, index_t, true, kCacheModes...>{
      reinterpret_cast<const f8_t*>(operand.data), operand.bytes};
}

}  // namespace ck

#include "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3_b_preshuffle.hpp"

namespace genai_ops::ck_ops {
namespace compat {

using Op = device::DeviceGemmMultiD_Xdl_CShuffle_V3_BPreshuffle<
    Row, Column, None, Row, Fp8, Fp8, None, float, float, float, Unchanged, Unchanged, Unchanged,
    kPadding, kTile.threads(), GENAI_CK_TILE(Fp8)>;

// `more` is what this CK takes after the element ops.
template <class Grid, class F, class... More>
GENAI_DEVICE void run_gridwise(const Fp8* x, const Fp8* w, float* y,
                               const typename Grid::Problem& problem, More... more) {
  typename Grid::DsGridPointer none;
  __shared__ char lds[lds_bytes<Grid>()];
  if constexpr (kTile.version() == 1) {
    Grid::template Run<F::kLoops, kSet, F::kTail>(x, w, none, y, lds, problem, {}, {}, {}, more...);
  } else {
    __shared__ char other_lds[lds_bytes<Grid>()];
    Grid::template Run_2Lds<F::kLoops, kSet, F::kTail>(x, w, none, y, lds, other_lds, problem, {},
                                                       {}, {}, more...);
  }
}

template <class Grid, class F>
GENAI_DEVICE void run_preshuffled(const Task& task) {
  const GemmGroup& tile = task.tile;
  auto problem = problem_of<Grid>(task);
  const int w_stride = tile.w.row_bytes;
  const Operand x{tile.x.data, (problem.M - 1) * problem.StrideA + problem.K};
  const Operand w{tile.w.data, int(round_up(problem.N, kShuffleSide)) * w_stride -
                                   task.first_k * int(kShuffleSide)};
  TileResults::Sums sums;
  TileResults results{sums};
  const auto run = [&](auto... more) __attribute__((always_inline)) {
    run_gridwise<Grid, F>(reinterpret_cast<const Fp8*>(&x), reinterpret_cast<const Fp8*>(&w),
                          reinterpret_cast<float*>(&results), problem, more...);
  };
  // The weight's own K is in the problem, or else an argument after the first step's number.
  if constexpr (requires { problem.BK0Shuffled; }) {
    problem.BN0Shuffled = Grid::CalculateBN0Shuffled(kTile.n);
    problem.BK0Shuffled = Grid::CalculateBK0Shuffled(w_stride);
    run();
  } else {
    run(0, w_stride);
  }
  require_hooked(results.are_complete() && x.is_hooked && w.is_hooked);
  results.write(task, false);
}

}  // namespace compat

template <int kSteps>
GENAI_DEVICE void run_tile(const Work& work) {
  using namespace compat;
  Task task;
  if (!find_task<L::kX, L::kW, false>(work, task)) return;
  run_preshuffled<Gridwise<Op>, Form<Gridwise<Op>, kSteps>>(task);
}

}  // namespace genai_ops::ck_ops
