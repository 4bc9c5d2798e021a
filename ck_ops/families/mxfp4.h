// MXFP4 by MXFP4, on gfx950's scaled matrix instructions.
#pragma once

#include "ck_ops/ck_compat.h"

namespace genai_ops::ck_ops::compat {

inline constexpr int kMxBlock = 32;
static_assert(kTile.k == 8 * kMxBlock && kTile.version() == 3 && !kTile.any_k);

// Reads plain or blocked scales where they are; CK wants an order of its own. At each step it asks
// for a word for each of a wave's strips of 32 rows in turn. That has the scales of two rows 16
// apart, in two blocks 4 apart. They were loaded a step earlier.
struct MxScaleReader {
  static constexpr int kMostStrips = 4;

  GENAI_DEVICE MxScaleReader(const BlockScales& all, const Task& task, int64_t first_row, int rows,
                             int wave, int waves, int count)
      : scales(all),
        strips(count),
        one_along(all.along(1)),
        four_along(all.along(4)),
        last_block(uint32_t(task.whole_k) / kMxBlock - 1),
        block(uint32_t(task.first_k) / kMxBlock + threadIdx.x % gpu::kWave / 16) {
#pragma unroll
    for (int i = 0; i < 2 * strips; ++i) {
      const int row = (i / 2 * waves + wave) * 32 + i % 2 * 16 + threadIdx.x % 16;
      row_offsets[i] = scales.down(first_row + std::min(row, rows - 1));
      if (i % 2) fetch();
    }
  }

  GENAI_DEVICE void fetch() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The pipeline reads ahead, past the last block.
      const uint32_t own = std::min(block + i / 2 * 4, last_block);
      const uint32_t along = own / 4 * four_along + own % 4 * one_along;
      bytes[4 * turn + i] = load<uint8_t>(scales.data + (row_offsets[2 * turn + i % 2] + along));
    }
    if (++turn == strips) turn = 0, block += kTile.k / kMxBlock;
  }

  GENAI_DEVICE uint32_t next() {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= bytes[4 * turn + i] << 8 * i;
    fetch();
    is_hooked = true;
    return word;
  }

  const BlockScales& scales;
  const int strips;
  const uint32_t one_along, four_along;  // `along` would put branches in the main loop.
  const uint32_t last_block;
  uint32_t block;
  Vector<uint32_t, 2 * kMostStrips> row_offsets = 0;
  Vector<uint32_t, 4 * kMostStrips> bytes = 0;
  int turn = 0;
  bool is_hooked = false;
};

struct MxScaleBuffer {
  template <class Word>
  GENAI_DEVICE Word Get(ck::index_t, bool) const {
    return __builtin_bit_cast(Word, reader.next());
  }

  MxScaleReader& reader;
};

}  // namespace genai_ops::ck_ops::compat

namespace ck {

GENAI_CK_HOOK(const int32_t) {
  using namespace genai_ops::ck_ops::compat;
  return MxScaleBuffer{*reinterpret_cast<MxScaleReader*>(const_cast<int32_t*>(object))};
}

}  // namespace ck

#include "ck/tensor_operation/gpu/device/impl/device_gemm_xdl_cshuffle_v3_mx.hpp"

namespace genai_ops::ck_ops {
namespace compat {

using Fp4 = ck::f4x2_pk_t;

// The last value keeps LDS in the order of the loads. The op's own views of it undo their swizzle.
#define GENAI_CK_MX_COPY(Copy)                                                                 \
  ck::Sequence<Copy::kAlong, Copy::kDown, 1>, ck::Sequence<1, 0, 2>, ck::Sequence<1, 0, 2>, 2, \
      Copy::kVector, Copy::kLdsVector, true

// It counts K in bytes, and takes matrix instructions two by two.
using Op = device::DeviceGemmMX_Xdl_CShuffleV3<
    Row, Column, Row, Fp4, int32_t, Fp4, int32_t, float, float, float, Unchanged, Unchanged,
    Unchanged, kPadding, kMxBlock, kTile.threads(), kTile.m, kTile.n, L::kTile.k, 16, 16,
    kTile.mfma, kTile.mfma, 2 * L::kRepeatM, 2 * L::kRepeatN, GENAI_CK_MX_COPY(L::XCopy),
    GENAI_CK_MX_COPY(L::WCopy), 2, 2 * L::kRepeatN, ck::Sequence<1, L::kRunsDown, 1, L::kRunsAlong>,
    L::kSumsAtOnce, ck::BlockGemmPipelineScheduler::Intrawave, ck::BlockGemmPipelineVersion::v3>;

}  // namespace compat

template <int kSteps>
GENAI_DEVICE void run_tile(const Work& work) {
  using namespace compat;
  using Grid = Gridwise<Op>;
  using F = Form<Grid, kSteps>;
  __shared__ char lds[lds_bytes<Grid>()], other_lds[lds_bytes<Grid>()];
  Task task;
  if (!find_task<Dtype::e2m1, Dtype::e2m1, false>(work, task)) return;
  const GemmGroup& tile = task.tile;
  const int wave = threadIdx.x / gpu::kWave;
  MxScaleReader x_scales(work.x_coding.scale, task, task.row, tile.m, wave / kTile.waves_n,
                         kTile.waves_m, L::kRepeatM);
  MxScaleReader w_scales(work.w_coding.scale, task, task.column, tile.n, wave % kTile.waves_n,
                         kTile.waves_n, L::kRepeatN);
  Task in_bytes = task;
  in_bytes.tile.k /= 2;
  TileResults::Sums sums;
  TileResults results{sums};
  Grid::template Run_2Lds<F::kLoops, kSet, F::kTail>(
      reinterpret_cast<const Fp4*>(tile.x.data), reinterpret_cast<const int32_t*>(&x_scales),
      reinterpret_cast<const Fp4*>(tile.w.data), reinterpret_cast<const int32_t*>(&w_scales),
      reinterpret_cast<float*>(&results), lds, other_lds, problem_of<Grid>(in_bytes));
  require_hooked(results.are_complete() && x_scales.is_hooked && w_scales.is_hooked &&
                 x_scales.turn == 0);
  results.write(task, false);
}

}  // namespace genai_ops::ck_ops
