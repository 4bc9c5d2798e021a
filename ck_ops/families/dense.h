// Weights in rows, whose scales wait for the epilogue.
#pragma once

#include "ck_ops/ck_compat.h"
// This one needs the above.
#include "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3.hpp"

namespace genai_ops::ck_ops {
namespace compat {

// Weights become bf16, exactly, on their way to LDS.
struct WidenFp8 {
  __device__ void operator()(ck::bhalf_t& value, const int8_t& code) const {
    value = __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_f32_fp8(code, 0)) >> 16;
  }
};

constexpr bool kWidens = kFamily == Family::weight_only;
using X =
    std::conditional_t<L::kX == Dtype::bf16, ck::bhalf_t,
                       std::conditional_t<L::kX == Dtype::f32, float,
                                          std::conditional_t<L::kX == Dtype::i8, int8_t, Fp8>>>;
using W = std::conditional_t<kWidens, int8_t, X>;

using Op = device::DeviceGemmMultiD_Xdl_CShuffle_V3<
    Row, Column, None, Row, X, W, None, Sum, Sum, Sum, Unchanged,
    std::conditional_t<kWidens, WidenFp8, Unchanged>, Unchanged, kPadding, kTile.threads(),
    GENAI_CK_TILE(X)>;

}  // namespace compat

template <int kSteps>
GENAI_DEVICE void run_tile(const Work& work) {
  using namespace compat;
  using Grid = Gridwise<Op>;
  using F = Form<Grid, kSteps>;
  __shared__ char lds[lds_bytes<Grid>()];
  Task task;
  if (!find_task<L::kX, L::kW, false>(work, task)) return;
  TileResults::Sums sums;
  TileResults results{sums};
  typename Grid::DsGridPointer none;
  Grid::template Run<F::kLoops, kSet, F::kTail>(
      reinterpret_cast<const X*>(task.tile.x.data), reinterpret_cast<const W*>(task.tile.w.data),
      none, reinterpret_cast<Sum*>(&results), lds, problem_of<Grid>(task), {}, {}, {});
  require_hooked(results.are_complete());
  results.write(task, false);
}

}  // namespace genai_ops::ck_ops
