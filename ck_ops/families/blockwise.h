// One scale for each 1 x 128 of X and each 128 x 128 of W.
#pragma once

#include "ck_ops/ck_compat.h"

namespace genai_ops::ck_ops::compat {

static_assert(kTile.k % kGroupwiseSide == 0 && kGroupwiseSide % kTile.m == 0 &&
                  kGroupwiseSide % kTile.n == 0,
              "a step must be whole blocks of K, and lie within one block of M and of N");

// Reads scales at any strides, where CK's own offsets suit only adjacent ones over a whole K. At
// each step, CK asks for the scales of each of a thread's rows in turn.
struct ScaleReader {
  static constexpr int kInAStep = kTile.k / kGroupwiseSide;
  using Values = typename ck::vector_type<float, kInAStep>::type;

  GENAI_DEVICE Values next() {
    std::array<float, kInAStep> values;
#pragma unroll
    for (int i = 0; i < kInAStep; ++i) {
      // The pipeline reads ahead, past the last block.
      values[i] = load<float>(scales.at(0, std::min(block + i, last_block)) + row_offsets[turn]);
    }
    if (++turn == rows) turn = 0, block += kInAStep;
    is_hooked = true;
    return __builtin_bit_cast(Values, values);
  }

  Scales scales;
  int last_block, rows;
  Vector<uint32_t, L::kRepeatM> row_offsets = 0;
  int turn = 0, block = 0;
  bool is_hooked = false;
};

struct ScaleBuffer {
  template <class Values>
  GENAI_DEVICE Values Get(ck::index_t, bool) const {
    static_assert(sizeof(Values) == sizeof(ScaleReader::Values));
    return reader.next();
  }

  ScaleReader& reader;
};

}  // namespace genai_ops::ck_ops::compat

namespace ck {

GENAI_CK_HOOK(const float) {
  using namespace genai_ops::ck_ops::compat;
  return ScaleBuffer{*reinterpret_cast<ScaleReader*>(const_cast<float*>(object))};
}

}  // namespace ck

#include "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3_ab_scale.hpp"

namespace genai_ops::ck_ops {
namespace compat {

using Op = device::DeviceGemmMultiD_ABScale_Xdl_CShuffle_V3<
    Row, Column, None, Row, Fp8, float, Fp8, float, None, float, float, float, Unchanged, Unchanged,
    Unchanged, kPadding, kTile.threads(), 1, kGroupwiseSide, kGroupwiseSide, GENAI_CK_TILE(Fp8)>;

// A lane can apply its own row's scale only if the matrix instructions' results are transposed.
template <class Xdlops>
constexpr bool kIsUntransposed = false;
template <template <class, int, int, int, class, bool> class Xdlops, class A, int kM, int kN,
          int kK, class B>
constexpr bool kIsUntransposed<Xdlops<A, kM, kN, kK, B, false>> = true;
static_assert(
    !kIsUntransposed<std::remove_cv_t<decltype(Gridwise<Op>::BlockwiseGemmPipe::xdlops_gemm)>>,
    "this CK has one scale for a whole tile of X, and not one for each row");

}  // namespace compat

template <int kSteps>
GENAI_DEVICE void run_tile(const Work& work) {
  using namespace compat;
  using Grid = Gridwise<Op>;
  using F = Form<Grid, kSteps>;
  __shared__ char lds[lds_bytes<Grid>()];
  Task task;
  if (!find_task<L::kX, L::kW, true>(work, task)) return;
  const GemmGroup& tile = task.tile;
  const int last_block = (uint32_t(tile.k) - 1) / kGroupwiseSide;
  ScaleReader x_scales{tile.x_scale, last_block, L::kRepeatM},
      w_scales{tile.w_scale, last_block, 1};
  // A lane holds the sums of one row from each strip.
  const int row = threadIdx.x / gpu::kWave / kTile.waves_n * kTile.mfma + threadIdx.x % kTile.mfma;
#pragma unroll
  for (int i = 0; i < L::kRepeatM; ++i) {
    x_scales.row_offsets[i] =
        std::min<int>(row + i * L::kStripRows, tile.m - 1) * uint32_t(tile.x_scale.row_bytes);
  }
  TileResults::Sums sums;
  TileResults results{sums};
  typename Grid::DsGridPointer none;
  Grid::template Run<F::kLoops, kSet, F::kTail>(
      reinterpret_cast<const Fp8*>(tile.x.data), reinterpret_cast<const Fp8*>(tile.w.data), none,
      reinterpret_cast<float*>(&results), reinterpret_cast<const float*>(&x_scales),
      reinterpret_cast<const float*>(&w_scales), lds, problem_of<Grid>(task), {}, {}, {});
  require_hooked(results.are_complete() && x_scales.is_hooked && w_scales.is_hooked &&
                 x_scales.turn == 0);
  results.write(task, true);
}

}  // namespace genai_ops::ck_ops
