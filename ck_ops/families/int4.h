// bf16 X by INT4 W, which becomes bf16 on its way to LDS.
//
// CK's own INT4 op takes only fp16, no zeros, and its own order of nibbles. So this is its dense
// op, with a buffer for W that reads and decodes the codes where they are.
#pragma once

#include "ck_ops/ck_compat.h"
#include "gpu_ops/mixed/decode.h"

namespace genai_ops::ck_ops::compat {

// CK is told that rows of W are this far apart, so an offset holds a row and a K.
inline constexpr int kWeightStride = 1 << 22;

// Reads a value of a type that is known only at run time. Tests of the type would be branches, and
// CK's scheduling of the main loop stops at each.
struct TypeMasks {
  GENAI_DEVICE explicit TypeMasks(Dtype dtype)
      : of_f32(mask(dtype == Dtype::f32)),
        of_bf16(mask(dtype == Dtype::bf16)),
        of_f16(mask(dtype == Dtype::f16)),
        of_int8(mask(dtype == Dtype::i8)) {}

  GENAI_DEVICE static uint32_t mask(bool is_set) { return __builtin_amdgcn_readfirstlane(-is_set); }
  GENAI_DEVICE static float either(uint32_t mask, float if_set, float otherwise) {
    return gpu::float_of((gpu::bits_of(if_set) & mask) | (gpu::bits_of(otherwise) & ~mask));
  }

  // For any other type it is 0.
  GENAI_DEVICE float value_of(uint32_t bits) const {
    return gpu::float_of((bits & of_f32) | (bits << 16 & of_bf16) |
                         (gpu::bits_of(gpu::f16_value(bits)) & of_f16) |
                         (gpu::bits_of(float(int8_t(bits))) & of_int8));
  }

  const uint32_t of_f32, of_bf16, of_f16, of_int8;
};

// At each step, CK asks for the same 8 elements of each of a thread's rows in turn. They were
// loaded a step earlier, so that decoding waits for nothing.
struct WeightReader {
  static constexpr int kRows = kTile.n / L::WCopy::kDown;
  static_assert(L::WCopy::kAlong * L::WCopy::kVector == kTile.k);

  // A load of any size would need a branch, so this takes the aligned word around the value.
  struct ScaleWords {
    GENAI_DEVICE void fetch(const BlockScales& scales, int row, uint32_t block) {
      const uintptr_t address =
          reinterpret_cast<uintptr_t>(scales.data) + rows[row] + block * scales.depth_bytes;
      words[row] = load<uint32_t>(reinterpret_cast<const uint8_t*>(address & -4));
      shifts[row] = address % 4 * 8;
    }
    GENAI_DEVICE uint32_t bits(int row) const { return words[row] >> shifts[row]; }

    Vector<int64_t, kRows> rows = 0;
    Vector<uint32_t, kRows> words = 0, shifts = 0;
  };

  GENAI_DEVICE void fetch(uint32_t at) {
    const uint32_t own = std::min<uint32_t>(at, task.tile.k - 8);
    const uint32_t block = coding.block.quotient(task.first_k + own);
    codes[turn] = load<uint32_t>(task.tile.w.data + (code_rows[turn] + own / 2));
    scales.fetch(coding.scale, turn, block), zeros.fetch(zero_source, turn, block);
  }

  GENAI_DEVICE Vector<uint32_t, 4> next(uint32_t offset) {
    if (!has_rows) {
      const int row = std::min<int>(offset / kWeightStride, task.tile.n - 1);
      code_rows[turn] = row * uint32_t(task.tile.w.row_bytes);
      scales.rows[turn] = coding.scale.down(task.column + row);
      zeros.rows[turn] = zero_source.down(task.column + row);
      fetch(k = offset % kWeightStride);
    }
    const float scale = scale_type.value_of(scales.bits(turn));
    const float zero = zero_type.value_of(zeros.bits(turn));
    const gpu::Affine affine{scale, zero * TypeMasks::either(zero_type.of_int8, -scale, 1)};
    Vector<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = gpu::decoded_pair<Dtype::i4>(codes[turn], i, affine);
    fetch(k + kTile.k);
    if (++turn == kRows) turn = 0, k += kTile.k, has_rows = true;
    return pairs;
  }

  const Task& task;
  const Coding& coding;
  const BlockScales zero_source;  // The scales again, if there are no zeros.
  const TypeMasks scale_type{coding.scale.dtype},
      zero_type{coding.zero.data ? coding.zero.dtype : Dtype::other};
  Vector<uint32_t, kRows> code_rows = 0, codes = 0;
  ScaleWords scales{}, zeros{};
  uint32_t k = 0;
  int turn = 0;
  bool has_rows = false;
};

// To CK the weight is fp16, only so that the hook can tell it from X.
struct WeightBuffer {
  using type = const ck::half_t;
  static constexpr ck::AddressSpaceEnum GetAddressSpace() { return ck::AddressSpaceEnum::Global; }

  template <class Values>
  GENAI_DEVICE Values Get(ck::index_t offset, bool) const {
    return __builtin_bit_cast(Values, reader.next(offset));
  }

  WeightReader& reader;
};

struct SameBits {
  __device__ void operator()(ck::bhalf_t& value, const ck::half_t& bits) const {
    value = __builtin_bit_cast(ck::bhalf_t, bits);
  }
};

}  // namespace genai_ops::ck_ops::compat

namespace ck {

GENAI_CK_HOOK(const half_t) {
  using namespace genai_ops::ck_ops::compat;
  return WeightBuffer{*reinterpret_cast<WeightReader*>(const_cast<half_t*>(object))};
}

}  // namespace ck

#include "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3.hpp"

namespace genai_ops::ck_ops {
namespace compat {

using Op =
    device::DeviceGemmMultiD_Xdl_CShuffle_V3<Row, Column, None, Row, ck::bhalf_t, ck::half_t, None,
                                             float, float, float, Unchanged, SameBits, Unchanged,
                                             kPadding, kTile.threads(), GENAI_CK_TILE(ck::bhalf_t)>;

}  // namespace compat

template <int kSteps>
GENAI_DEVICE void run_tile(const Work& work) {
  using namespace compat;
  using Grid = Gridwise<Op>;
  using F = Form<Grid, kSteps>;
  __shared__ char lds[lds_bytes<Grid>()];
  Task task;
  if (!find_task<Dtype::bf16, Dtype::i4, false>(work, task)) return;
  const Coding& coding = work.w_coding;
  WeightReader weights{task, coding, coding.zero.data ? coding.zero : coding.scale};
  auto problem = problem_of<Grid>(task);
  problem.StrideB = kWeightStride;
  TileResults::Sums sums;
  TileResults results{sums};
  typename Grid::DsGridPointer none;
  Grid::template Run<F::kLoops, kSet, F::kTail>(
      reinterpret_cast<const ck::bhalf_t*>(task.tile.x.data),
      reinterpret_cast<const ck::half_t*>(&weights), none, reinterpret_cast<float*>(&results), lds,
      problem, {}, {}, {});
  require_hooked(results.are_complete() && weights.has_rows && weights.turn == 0);
  results.write(task, false);
}

}  // namespace genai_ops::ck_ops
