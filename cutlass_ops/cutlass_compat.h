// CUTLASS's headers, and all that we know about how its versions differ. Whatever a CUTLASS bump
// may rename or reorder is named here and nowhere else.
//
// We take its main loops, their layouts in shared memory and their pipeline. Its header for all
// main loops also has those of other GPUs, and takes several times as long to compile.
#pragma once

// clang-format off: these headers need this order.
#include "cutlass/cutlass.h"
#include "cute/tensor.hpp"
#include "cutlass/gemm/collective/collective_mma_decl.hpp"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized_fp8.hpp"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized_fp8_blockwise_scaling.hpp"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_rs_warpspecialized_mixed_input.hpp"
#include "cutlass/gemm/collective/builders/sm90_gmma_builder.inl"
#include "cutlass/arch/reg_reconfig.h"
// clang-format on

#include "cutlass_features.h"  // The build writes it: a macro for each file in probes/.
#include "cutlass_ops/hopper/mixed.h"

#if GENAI_HAS_BLOCK_SCALED_ACCUM_SCHEDULES
#define GENAI_BLOCKWISE(Schedule) gemm::Schedule##FP8BlockScaledAccum
#else
#define GENAI_BLOCKWISE(Schedule) gemm::Schedule##FP8Blockwise
#endif

namespace genai_ops::cutlass_ops::compat {

// A main loop's tiles, and after them a 4-bit W's scales.
template <class Storage, int kStages, Dtype kElement>
struct ScaledTiles : Storage {
  RowScales<kElement> scales[kStages][kMixedRows];
};

}  // namespace genai_ops::cutlass_ops::compat

namespace cutlass::gemm::collective::detail {

// The mixed-input loop leaves reading and decoding A to this class. An unsigned A stands for e2m1.
template <class Policy, class TileShape, bool kSigned, class... Rest>
struct MixedInputUtils<
    CollectiveMma<Policy, TileShape, cute::tuple<integer_subbyte<4, kSigned>>, Rest...>> {
  static constexpr auto kElement = kSigned ? genai_ops::Dtype::i4 : genai_ops::Dtype::e2m1;
  using Fragment = genai_ops::cutlass_ops::Fragment<kElement>;

  // These size its own loads and scales, which we do not use.
  static constexpr int elements_per_smem_scale() { return 0; }
  static constexpr int elements_per_smem_zero() { return 0; }
  static constexpr uint32_t compute_tma_transaction_bytes_mk() { return 0; }
  static constexpr uint32_t compute_tma_transaction_bytes_nk() { return 0; }
  static constexpr uint32_t compute_tma_transaction_bytes_extra() { return 0; }
  CUTLASS_DEVICE static int retile_extra_mma_info(const auto&...) { return 0; }

  template <class Storage>
  CUTLASS_DEVICE static Fragment partition_extra_mma_info(const auto&, Storage& storage) {
    using Tiles = genai_ops::cutlass_ops::compat::ScaledTiles<Storage, Policy::Stages, kElement>;
    return {reinterpret_cast<const uint8_t*>(&storage.smem_A),
            static_cast<Tiles&>(storage).scales[0]};
  }

  CUTLASS_DEVICE static void copy_tensors_MK(const auto&, const auto&, const auto&,
                                             Fragment& fragment, int, int run, int stage) {
    if (run == 0) fragment.load(stage);
  }

  CUTLASS_DEVICE static void dequantize_A_kblock(const auto&, auto& values,
                                                 const Fragment& fragment, int run) {
    auto pairs = cute::recast<uint32_t>(values);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs(i, 0, run) = fragment.decoded(run, i);
  }
};

}  // namespace cutlass::gemm::collective::detail

namespace genai_ops::cutlass_ops::compat {

namespace gemm = cutlass::gemm;

template <bool kFirst, class First, class Second>
using Either = std::conditional_t<kFirst, First, Second>;

template <Dtype kType>
using Element =
    Either<bit_width(kType) == 4, cutlass::integer_subbyte<4, kType == Dtype::i4>,
           Either<kType == Dtype::i8, int8_t,
                  Either<kType == Dtype::bf16, cutlass::bfloat16_t, cutlass::float_e4m3_t>>>;

template <Family kFamily, Tile kTile, int kOtherBytes>
struct Builder {
  static constexpr bool kSwap = kTile.swap, kBlockScaled = kFamily == Family::blockwise;

  using A = Element<kSwap ? w_dtype_of(kFamily) : x_dtype_of(kFamily)>;
  using B = Element<kSwap ? x_dtype_of(kFamily) : w_dtype_of(kFamily)>;
  using TileShape = cute::Shape<cute::Int<kSwap ? kTile.n : kTile.m>,
                                cute::Int<kSwap ? kTile.m : kTile.n>, cute::Int<kTile.k>>;

  // With scales that lie row after row, the loop expects them from cp.async, and not from TMA.
  using Blocks =
      cutlass::detail::Sm90BlockwiseScaleConfig<kSwap ? kGroupwiseSide : 1,
                                                kSwap ? 1 : kGroupwiseSide, kGroupwiseSide,
                                                cute::GMMA::Major::K, cute::GMMA::Major::K>;
  template <class Order, class Scales>
  using Layout = Either<kBlockScaled, cute::tuple<Order, Scales>, Order>;

  template <class Plain, class Fast, class BlockScaled>
  using BySums = Either<kBlockScaled, BlockScaled, Either<kTile.fast_accum, Fast, Plain>>;
  using KernelSchedule = Either<kTile.schedule == Schedule::pingpong,
                                BySums<gemm::KernelTmaWarpSpecializedPingpong,
                                       gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum,
                                       GENAI_BLOCKWISE(KernelTmaWarpSpecializedPingpong)>,
                                BySums<gemm::KernelTmaWarpSpecializedCooperative,
                                       gemm::KernelTmaWarpSpecializedCooperativeFP8FastAccum,
                                       GENAI_BLOCKWISE(KernelTmaWarpSpecializedCooperative)>>;

  // The mixed-input loop's storage ends in empty arrays, which its builder does not count.
  static constexpr int kPadding = kFamily == Family::weight_only || is_4_bit(kFamily) ? 1024 : 0;
  // Nor does it know of our scales.
  static constexpr int kMixedStageBytes =
      kMixedDepth * (2 * kTile.m + kMixedRows / 2) + kMixedRows * 16;
  using Stages = Either<is_4_bit(kFamily),
                        gemm::collective::StageCount<(kHopperSharedBytes - kOtherBytes - kPadding) /
                                                     kMixedStageBytes>,
                        gemm::collective::StageCountAutoCarveout<kOtherBytes + kPadding>>;

  // Only its loads depend on the cluster, and we make our own.
  using Mainloop = typename gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, A,
      Layout<cutlass::layout::RowMajor, typename Blocks::LayoutSFA>, 128 / cute::sizeof_bits_v<A>,
      B, Layout<cutlass::layout::ColumnMajor, typename Blocks::LayoutSFB>, 16 / sizeof(B),
      Either<kFamily == Family::int8, int32_t, float>, TileShape,
      cute::Shape<cute::_1, cute::_1, cute::_1>, Stages, KernelSchedule>::CollectiveOp;
};

// One of the main loops, by what the kernel needs of it. Its stages take all of the shared memory
// but `kOtherBytes`.
template <Family kFamily, Tile kTile, int kOtherBytes>
struct Loop {
  using Mainloop = typename Builder<kFamily, kTile, kOtherBytes>::Mainloop;
  using Pipeline = typename Mainloop::MainloopPipeline;
  using State = typename Mainloop::PipelineState;
  using Tiles =
      Either<is_4_bit(kFamily),
             ScaledTiles<typename Mainloop::TensorStorage, Pipeline::Stages, w_dtype_of(kFamily)>,
             typename Mainloop::TensorStorage>;
  using Sum = typename Mainloop::ElementAccumulator;
  using Turns = cutlass::OrderedSequenceBarrier<1, 2>;

  // A stage has a box of all its rows for each 128 bytes of K. Then comes the next stage.
  template <bool kOfX>
  CUTLASS_DEVICE static uint32_t operand_address(Tiles& tiles) {
    const void *const a = &tiles.smem_A, *const b = &tiles.smem_B;
    return cute::cast_smem_ptr_to_uint(kOfX == kTile.swap ? b : a);
  }

  // A stage has one for each row of X, or for each 128 of W.
  template <bool kOfX>
  CUTLASS_DEVICE static uint32_t scales_address(Tiles& tiles) {
    return cute::cast_smem_ptr_to_uint(kOfX == kTile.swap ? tiles.smem_SFB.data()
                                                          : tiles.smem_SFA.data());
  }

  // Every thread must call it. The block, or its cluster, must then meet before any goes on.
  CUTLASS_DEVICE static void set_up(typename Pipeline::SharedStorage& barriers) {
    Pipeline::init_barriers(barriers, parameters(), Cluster{});
  }

  // The leader expects `bytes` from TMA in each stage.
  CUTLASS_DEVICE static Pipeline for_loading(typename Pipeline::SharedStorage& barriers,
                                             bool is_leader, uint32_t bytes) {
    typename Pipeline::Params own = parameters();
    own.role = Pipeline::ThreadCategory::Producer;
    own.is_leader = is_leader, own.transaction_bytes = bytes;
    return {barriers, own, Cluster{}, cute::false_type{}, cute::false_type{}};
  }

  CUTLASS_DEVICE static Pipeline for_multiplying(typename Pipeline::SharedStorage& barriers) {
    typename Pipeline::Params own = parameters();
    own.role = Pipeline::ThreadCategory::Consumer;
    return {barriers, own, Cluster{}, cute::false_type{}, cute::true_type{}};
  }

  // Adjacent sums are in WGMMA's layout, for one band of A's rows after another.
  CUTLASS_DEVICE static auto new_sums() {
    auto sums = cute::partition_fragment_C(typename Mainloop::TiledMma{},
                                           cute::take<0, 2>(typename Mainloop::TileShape{}));
    static_assert(cute::size<2>(sums) == 1, "one instruction must take all of B's rows");
    // The loops that move their sums to fp32 add to these. The others start afresh.
    if (x_dtype_of(kFamily) == Dtype::e4m3fn && !kTile.fast_accum) cute::clear(sums);
    return sums;
  }

  // Calls `issued` once the tensor cores have been given the last step.
  template <class Sums, class Issued>
  CUTLASS_DEVICE static void multiply(Pipeline pipeline, State state, Sums& sums, int steps,
                                      int thread, Tiles& tiles, const Issued& issued) {
    Mainloop mainloop;
    mainloop.mma(pipeline, state, sums, steps, thread, tiles, typename Mainloop::Params{});
    issued();
    mainloop.mma_tail(pipeline, state, steps);
    cute::warpgroup_fence_operand(sums);
  }

 private:
  using Cluster = cute::Shape<cute::Int<kTile.cluster()>, cute::_1, cute::_1>;

  CUTLASS_DEVICE static typename Pipeline::Params parameters() {
    typename Pipeline::Params both;
    both.num_consumers = 32 * kTile.warps();
    both.num_producers = Mainloop::NumProducerThreadEvents + is_4_bit(kFamily) * gpu::kWave;
    return both;
  }
};

}  // namespace genai_ops::cutlass_ops::compat
