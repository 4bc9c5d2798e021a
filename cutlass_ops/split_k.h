// Adds up the slices of a split K within the GEMM's own launch.
//
// Each warp stores its sums, and counts itself in. The last of those with the same results adds all
// the slices, always in their order, and goes on to the epilogue. No warp waits for another, so the
// blocks need not run at the same time.
#pragma once

#include <type_traits>

#include "cutlass_ops/tiling.h"
#include "gpu_ops/platform.h"

namespace genai_ops::cutlass_ops {

// The whole warp must call each function. `kCount` sums are in each lane.
template <int kCount, class Sum>
class Slices {
 public:
  // `share` tells this warp's results from all others of the launch.
  GENAI_DEVICE Slices(const SplitK& split, uint32_t share) : split_(split), share_(share) {}

  // Clearing the counters would take a launch. So a counter in use carries a mark, which the first
  // slice to come sets and the last one wipes. Stale memory matches a given 56 bits with odds of
  // 2^-56 if it is random, and these are signalling NaNs, which no kernel leaves behind.
  GENAI_DEVICE void claim() const {
    if (split_.slices == 1 || lane() > 0) return;
    const unsigned long long found = *static_cast<volatile unsigned long long*>(counter());
    if (found >> 8 != kMark >> 8) atomicCAS(counter(), found, kMark);
  }

  // Returns whether `sums` now hold all of K. Otherwise another warp will finish them.
  GENAI_DEVICE bool add(Sum* sums, uint32_t slice) const {
    if (split_.slices == 1) return true;
    // A share's slices follow one another, and each has four sums of every lane in turn.
    Four* const all =
        static_cast<Four*>(split_.sums) + int64_t{share_} * split_.slices * kSliceFours + lane();
    Four* const own = all + slice * kSliceFours;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      __stcg(own + i / 4 * gpu::kWave, Four{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
    __threadfence();
    __syncwarp();
    const uint32_t earlier = lane() == 0 ? atomicAdd(counter(), 1ull) % 256 : 0;
    if (gpu::from_lane(earlier, 0) + 1 < split_.slices) return false;
    __threadfence();
    if (lane() == 0) *counter() = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < split_.slices; first += kAhead) {
      const Four* const from = all + first * kSliceFours;
#pragma unroll
      for (int i = 0; i < kAhead * kCount; i += 4) {
        // Otherwise the assembler starts every load at once, and runs out of registers.
        if (i % kSumsAtOnce == 0) __syncwarp();
        const bool exists = i < kCount || first + i / kCount < split_.slices;
        const Four four = exists ? __ldcg(from + i / 4 * gpu::kWave) : Four{};
        Sum* const to = sums + i % kCount;
        accumulate(to[0], four.x), accumulate(to[1], four.y);
        accumulate(to[2], four.z), accumulate(to[3], four.w);
      }
    }
    return true;
  }

 private:
  using Four = std::conditional_t<std::is_integral_v<Sum>, int4, float4>;
  static constexpr unsigned long long kMark = 0x7F93A5C6'FFB1D700;
  static_assert(kMostSlices < 256, "the count is a counter's last byte");
  static constexpr int kSliceFours = kCount / 4 * gpu::kWave;
  static constexpr int kSumsAtOnce = 32, kAhead = ceil_div(kSumsAtOnce, kCount);  // In slices.

  GENAI_DEVICE static int lane() { return threadIdx.x % gpu::kWave; }
  GENAI_DEVICE static void accumulate(float& sum, float more) { sum += more; }
  GENAI_DEVICE static void accumulate(int32_t& sum, int32_t more) { sum = uint32_t(sum) + more; }

  GENAI_DEVICE unsigned long long* counter() const { return split_.counters + share_; }

  const SplitK& split_;
  uint32_t share_;
};

}  // namespace genai_ops::cutlass_ops
