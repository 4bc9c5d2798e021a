// What a block of an instance's kernel does. One warp loads tiles with TMA, and two warpgroups run
// CUTLASS's main loop over them. Blocks stay for as long as there are tasks.
#pragma once

#include "cutlass_ops/cutlass_compat.h"
#include "cutlass_ops/hopper/results.h"
#include "cutlass_ops/split_k.h"
#include "gpu_ops/dependents.h"

namespace genai_ops::cutlass_ops {

template <Family kFamily, Tile kTile>
class Block {
  static constexpr bool kBlockScaled = kFamily == Family::blockwise;
  static constexpr bool kTakesTurns = kTile.schedule == Schedule::pingpong;
  static constexpr int kXRowBytes = bytes_of(x_dtype_of(kFamily), kTile.k);
  static constexpr int kWRowBytes = bytes_of(w_dtype_of(kFamily), kTile.k);
  static constexpr int kXScales = kBlockScaled ? kTile.m : 0;
  static constexpr int kWScales = kBlockScaled ? kTile.n / kGroupwiseSide : 0;

  using Loop = compat::Loop<kFamily, kTile, sizeof(ResultBuffers) + sizeof(FactorBuffers) + 256>;
  using Pipeline = typename Loop::Pipeline;
  using State = typename Loop::State;

  struct Shared {
    ResultBuffers results;
    typename Loop::Tiles tiles;
    alignas(16) FactorBuffers factors;
    typename Pipeline::SharedStorage barriers;
    typename Loop::Turns::SharedStorage turns;
  };
  static_assert(sizeof(Shared) <= kHopperSharedBytes);

 public:
  GENAI_DEVICE static void run(const Work& work) {
    extern __shared__ __align__(1024) uint8_t memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = gpu::from_lane(threadIdx.x / gpu::kWave, 0);
    if (threadIdx.x == 0 && !work.groups) {
      tma::prefetch(work.whole.maps.x), tma::prefetch(work.whole.maps.w);
      if (work.extent.has_y_map) tma::prefetch(work.whole.maps.y);
    }
    Loop::set_up(shared.barriers);
    typename Loop::Turns turns(shared.turns, {uint32_t(warp / 8), kWarpgroup});
    if constexpr (kTile.cluster() > 1) {
      cute::cluster_arrive_relaxed(), cute::cluster_wait();
    }
    __syncthreads();
    gpu::wait_for_earlier_kernels();
    gpu::let_the_next_kernel_start();

    // The sums need more than a third of the registers. Loading scales takes more than TMA does.
    constexpr int kForLoading = is_4_bit(kFamily) ? 72 : 56;
    if (warp >= 4) {
      cutlass::arch::warpgroup_reg_alloc<(3 * 168 - kForLoading) / 2>();
      consume(work, shared, turns, warp - 4);
    } else {
      cutlass::arch::warpgroup_reg_dealloc<kForLoading>();
      if (warp == 0) produce(work, shared);
      if constexpr (is_4_bit(kFamily)) {
        if (warp > 0) produce_scales(work, shared, warp - 1);
      }
    }
  }

 private:
  template <bool kOfX>
  GENAI_DEVICE static void load_operand(const Group& group, const Task& task, uint32_t step,
                                        Shared& shared, int stage, uint32_t barrier) {
    constexpr Box kBox = kOfX ? kTile.x_box(kFamily) : kTile.w_box(kFamily);
    constexpr int kRows = kOfX ? kTile.m : kTile.n, kBytes = kOfX ? kXRowBytes : kWRowBytes;
    constexpr int kSharers = kRows / kBox.rows;
    const uint32_t own = blockIdx.x % kSharers * kBox.rows;
    const uint32_t to = Loop::template operand_address<kOfX>(shared.tiles) +
                        stage * kRows * kBytes + own * kBox.bytes;
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += kBox.bytes) {
      tma::load<kSharers>(to + byte * kRows, kOfX ? group.maps.x : group.maps.w,
                          step * kBytes + byte, (kOfX ? task.row : task.column) + own, barrier);
    }
  }

  // Rows past the edge keep whatever was there, for results that are never stored.
  GENAI_DEVICE static void load_scales(const Work& work, const Scheduler<kTile>& scheduler,
                                       const Task& task, uint32_t step, Shared& shared, int stage) {
    const GemmGroup& operands = scheduler.group().operands;
    const Scales x = operands.x_scale, w = operands.w_scale;
    const uint32_t lane = threadIdx.x;
    const uint32_t x_to = Loop::template scales_address<true>(shared.tiles) + stage * kXScales * 4;
    const uint32_t w_to = Loop::template scales_address<false>(shared.tiles) + stage * kWScales * 4;
#pragma unroll 1
    for (uint32_t i = lane; i < kXScales && task.row + i < scheduler.extent().m; i += gpu::kWave) {
      copy_async<4>(x_to + 4 * i, x.at((task.row + i) >> work.x_scale_shift, step));
    }
    const uint32_t block = task.column / kGroupwiseSide + lane;
    if (lane < kWScales && block * kGroupwiseSide < scheduler.extent().n) {
      copy_async<4>(w_to + 4 * lane, w.at(block, step));
    }
  }

  GENAI_DEVICE static void produce(const Work& work, Shared& shared) {
    const bool is_leader = cute::elect_one_sync();
    const uint32_t bytes = work.x_box_rows * kTile.cluster_n * kXRowBytes + kTile.n * kWRowBytes;
    Pipeline pipeline = Loop::for_loading(shared.barriers, is_leader, bytes);
    State state = cutlass::make_producer_start_state<Pipeline>();
    Scheduler<kTile> scheduler(work);
    uint32_t acquired = kNoGroup;
    for (Task task; scheduler.next(task); acquired = task.group) {
      // Only block scales need the other lanes.
      if (is_leader || kBlockScaled) {
        const Group& group = scheduler.group();
        if (is_leader && work.groups && task.group != acquired) {
          tma::acquire(group.maps.x), tma::acquire(group.maps.w);
        }
#pragma unroll 1
        for (uint32_t step = task.first_step; step < task.first_step + task.steps; ++step) {
          pipeline.producer_acquire(state);
          if (is_leader) {
            const uint32_t barrier = shared_address(pipeline.producer_get_barrier(state));
            load_operand<true>(group, task, step, shared, state.index(), barrier);
            load_operand<false>(group, task, step, shared, state.index(), barrier);
          }
          if constexpr (kBlockScaled) {
            load_scales(work, scheduler, task, step, shared, state.index());
            pipeline.producer_commit(state, cutlass::arch::cpasync_barrier_arrive_noinc);
          }
          ++state;
        }
      }
      __syncwarp();
    }
    // The cluster's other block still signals this one's barriers.
    if (is_leader) pipeline.producer_tail(state);
  }

  // The loading warpgroup's other warps take the steps in turn, so each can wait for its loads.
  GENAI_DEVICE static void produce_scales(const Work& work, Shared& shared, int turn) {
    constexpr int kWarps = 3;
    static_assert(Pipeline::Stages >= kWarps, "or a warp could mistake a barrier's phase");
    Pipeline pipeline = Loop::for_loading(shared.barriers, false, 0);
    State state = cutlass::make_producer_start_state<Pipeline>();
    Scheduler<kTile> scheduler(work);
    for (Task task; scheduler.next(task);) {
#pragma unroll 1
      for (uint32_t step = task.first_step; step < task.first_step + task.steps; ++step, ++state) {
        if (turn--) continue;
        turn = kWarps - 1;
        const ScaleLoader<w_dtype_of(kFamily)> scales(work.w_coding, work.extent, task.column,
                                                      step);
        pipeline.producer_acquire(state);
        scales.store(shared.tiles.scales[state.index()]);
        cutlass::arch::ClusterBarrier::arrive(pipeline.producer_get_barrier(state));
      }
    }
  }

  GENAI_DEVICE static void consume(const Work& work, Shared& shared, typename Loop::Turns& turns,
                                   int warp) {
    using Own = Results<kFamily, kTile>;
    const bool is_first_lane = threadIdx.x % gpu::kWave == 0;
    const Pipeline pipeline = Loop::for_multiplying(shared.barriers);
    State state;
    Scheduler<kTile> scheduler(work);
    uint32_t acquired = kNoGroup, box = 0;
    bool skips = kTakesTurns && warp >= 4;
    for (Task task; scheduler.next(task); state.advance(task.steps), skips ^= kTakesTurns) {
      if (skips) continue;
      if (is_first_lane && work.groups && task.group != acquired && scheduler.extent().has_y_map) {
        tma::acquire(scheduler.group().maps.y);
      }
      acquired = task.group;
      const Own results(work.epilogue, scheduler, task, warp);
      const Slices<Own::kSums, typename Loop::Sum> slices(
          work.split, task.tile * kTile.warps() + warp % kTile.warps());
      if (results.exist()) slices.claim();
      __syncwarp();

      auto sums = Loop::new_sums();
      if (kTakesTurns) turns.wait();
      const int thread = (threadIdx.x - kWarpgroup) % (gpu::kWave * kTile.warps());
      Loop::multiply(pipeline, state, sums, task.steps, thread, shared.tiles, [&] {
        if (kTakesTurns) turns.arrive();
      });
      if (results.exist() && slices.add(sums.data(), task.slice)) {
        results.store(sums.data(), shared.results, shared.factors, box);
      }
    }
    if (is_first_lane) tma::wait_for_stores<0>();
  }
};

}  // namespace genai_ops::cutlass_ops
