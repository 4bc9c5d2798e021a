// What every family needs of CK, and how its versions differ in that. Each header in families/ adds
// its own op, and nothing else includes CK, so a change to one op breaks one family.
//
// We use a device op's gridwise GEMM, for one tile at a time. Its invoker would add up split K with
// atomics, in an order that varies, and fix the result's type at compile time.
#pragma once

#include <hip/hip_runtime.h>

#include <array>
#include <iostream>  // CK's headers use this and <map> without including them.
#include <map>

#include "ck/ck.hpp"
#include "ck_features.h"  // The build writes it: a macro for each file in probes/.

// CK compiles its kernels to empty ones for an architecture that it does not know.
#ifndef __gfx94__
#error this CK does not know the architecture: it leaves __gfx94__ undefined
#endif

#include "ck/utility/common_header.hpp"
#include "ck_ops/families/layout.h"
#include "ck_ops/families/results.h"

namespace genai_ops::ck_ops::compat {

// CK reaches global memory only through the buffers of make_dynamic_buffer. So we give it a pointer
// to an object of ours, and overload that function to give a buffer which calls the object.
//
// The compiler can always tell whether CK did so, and then drops the call of this function.
__device__ __attribute__((error("CK no longer uses a buffer as ck_compat.h expects"))) void
hook_does_not_apply();

GENAI_DEVICE void require_hooked(bool is_hooked) {
  if (!is_hooked) hook_does_not_apply();
}

// One unit is one row of a table: kFamily and kTile.
constexpr Dtype kW = kFamily == Family::bf16 || kFamily == Family::int4    ? Dtype::bf16
                     : kFamily == Family::int8 || kFamily == Family::mxfp4 ? Dtype::i8
                     : kFamily == Family::f32                              ? Dtype::f32
                                                                           : gpu::kOwnFp8;
// The MX op sees a byte as one element, and a square of four matrix instructions as one.
constexpr Tile kSeenTile = [](Tile tile) {
  if (kFamily == Family::mxfp4) tile.k /= 2, tile.mfma *= 2;
  return tile;
}(kTile);
using L = Layout<kSeenTile, kFamily == Family::weight_only ? Dtype::bf16 : kW, kW>;
using Sum = std::conditional_t<kFamily == Family::int8, int32_t, float>;
using TileResults = Results<L, Sum>;

struct ResultBuffer {
  template <ck::InMemoryDataOperationEnum kOperation, class Sums>
  GENAI_DEVICE void Update(ck::index_t offset, bool, const Sums& sums) {
    static_assert(kOperation == ck::InMemoryDataOperationEnum::Set);
    results.take(offset, sums);
  }

  TileResults& results;
};

}  // namespace genai_ops::ck_ops::compat

// Declares such an overload, for pointers to `Element`.
#define GENAI_CK_HOOK(Element)                                        \
  template <AddressSpaceEnum kSpace, auto... kCacheModes, class Size> \
    requires(kSpace == AddressSpaceEnum::Global)                      \
  GENAI_DEVICE auto make_dynamic_buffer(Element* object, Size)

namespace ck {

GENAI_CK_HOOK(genai_ops::ck_ops::compat::Sum) {
  using namespace genai_ops::ck_ops::compat;
  return ResultBuffer{*reinterpret_cast<TileResults*>(object)};
}

}  // namespace ck

#include "ck/tensor_operation/gpu/device/gemm_specialization.hpp"
#include "ck/tensor_operation/gpu/device/tensor_layout.hpp"
#include "ck/tensor_operation/gpu/element/element_wise_operation.hpp"

namespace genai_ops::ck_ops::compat {

namespace device = ck::tensor_operation::device;
using Row = ck::tensor_layout::gemm::RowMajor;
using Column = ck::tensor_layout::gemm::ColumnMajor;
using Unchanged = ck::tensor_operation::element_wise::PassThrough;
using None = ck::Tuple<>;
using Fp8 = ck::f8_t;  // The architecture's own e4m3.

// M and N need no padding: buffer bounds and masked stores cover them.
constexpr auto kPadding =
    kTile.any_k ? device::GemmSpecialization::KPadding : device::GemmSpecialization::Default;
constexpr auto kSet = ck::InMemoryDataOperationEnum::Set;

// The template arguments of a device op, from the tile on. `X` is the type that is multiplied.
#define GENAI_CK_COPY(Copy)                                                                    \
  ck::Sequence<Copy::kAlong, Copy::kDown, 1>, ck::Sequence<1, 0, 2>, ck::Sequence<1, 0, 2>, 2, \
      Copy::kVector, Copy::kLdsVector, 0
#define GENAI_CK_TILE(X)                                                                          \
  kTile.m, kTile.n, kTile.k, L::XCopy::kVector, L::WCopy::kVector, kTile.mfma, kTile.mfma,        \
      L::kRepeatM, L::kRepeatN, GENAI_CK_COPY(L::XCopy), GENAI_CK_COPY(L::WCopy), 1, L::kRepeatN, \
      ck::Sequence<1, L::kRunsDown, 1, L::kRunsAlong>, ck::Sequence<L::kSumsAtOnce>,              \
      kTile.is_interwave() ? ck::BlockGemmPipelineScheduler::Interwave                            \
                           : ck::BlockGemmPipelineScheduler::Intrawave,                           \
      kTile.version() == 1   ? ck::BlockGemmPipelineVersion::v1                                   \
      : kTile.version() == 2 ? ck::BlockGemmPipelineVersion::v2                                   \
                             : ck::BlockGemmPipelineVersion::v3,                                  \
      X

// A CK that also builds for waves of 32 has a gridwise GEMM for each width.
template <class Op>
constexpr auto gridwise_of() {
  if constexpr (requires { typename Op::GridwiseGemm64; }) {
    return std::type_identity<typename Op::GridwiseGemm64>{};
  } else {
    return std::type_identity<typename Op::GridwiseGemm>{};
  }
}
template <class Op>
using Gridwise = typename decltype(gridwise_of<Op>())::type;

template <class Grid>
GENAI_DEVICE constexpr int lds_bytes() {
#if GENAI_HAS_DEVICE_ARCH
  if constexpr (requires { Grid::GetSharedMemoryNumberOfByte(ck::get_device_arch()); })
    return Grid::GetSharedMemoryNumberOfByte(ck::get_device_arch());
  else
#endif
    return Grid::GetSharedMemoryNumberOfByte();
}

// The form of the pipeline for `kSteps` of K. It must also suit the other counts that share it.
template <class Grid, int kSteps>
struct Form {
  static constexpr bool kLoops = Grid::CalculateHasMainKBlockLoop(kSteps * kSeenTile.k);
  static constexpr auto kTail = Grid::CalculateKBlockLoopTailNum(kSteps * kSeenTile.k);

  template <int kOther>
  static constexpr bool kSuits =
      kernel_steps(kFamily, kTile, kOther) != kSteps ||
      (Grid::CalculateHasMainKBlockLoop(kOther * kSeenTile.k) == kLoops &&
       Grid::CalculateKBlockLoopTailNum(kOther * kSeenTile.k) == kTail);
  static_assert(kSuits<kSteps + 1> && kSuits<kSteps + 2> && kSuits<kSteps + 4>,
                "this CK's pipeline prefetches otherwise than kernel_steps() in instance.h says");
};

// Some ops construct theirs only on the host, so this sets the fields.
template <class Grid>
GENAI_DEVICE auto problem_of(const Task& task) {
  using Problem = typename Grid::Problem;
  auto problem = __builtin_bit_cast(Problem, std::array<char, sizeof(Problem)>{});
  const GemmGroup& tile = task.tile;
  const int m = uniform(tile.m), n = uniform(tile.n);
  // This lets the compiler drop CK's map from blocks to tiles.
  __builtin_assume(m > 0 && m <= kTile.m && n > 0 && n <= kTile.n);
  problem.M = m, problem.N = n;
  problem.MPadded = kTile.m, problem.NPadded = kTile.n;
  problem.MBlock = problem.NBlock = problem.KBatch = 1;
  constexpr uint32_t kLoaded = std::max(L::XCopy::kVector, L::WCopy::kVector);
  problem.K = problem.KRead = (uint32_t(tile.k) + kLoaded - 1) / kLoaded * kLoaded;
  problem.KPadded = steps_over<uint32_t>(kFamily, kSeenTile, problem.K) * kSeenTile.k;
  problem.AK0 = problem.KPadded / L::XCopy::kVector;
  problem.BK0 = problem.KPadded / L::WCopy::kVector;
  problem.StrideA = uint32_t(tile.x.row_bytes) / size_of(L::kX);
  problem.StrideB = uint32_t(tile.w.row_bytes) / size_of(L::kW);
  problem.StrideC = kResultStride;
  return problem;
}

}  // namespace genai_ops::ck_ops::compat
