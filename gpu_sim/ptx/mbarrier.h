// An mbarrier, in its 8 bytes of shared memory. A phase ends when all of its arrivals have come,
// and all of the bytes that it was told to expect.
#pragma once

#include "gpu_sim/ptx/machine.h"

namespace genai_ops::sim::ptx {

struct [[gnu::may_alias]] Mbarrier {
  static constexpr uint64_t kMark = 0x55;

  static Mbarrier& at(Block& block, uint32_t address) {
    return *reinterpret_cast<Mbarrier*>(block.shared_at(address, 8, 8));
  }
  const uint8_t* place() const { return reinterpret_cast<const uint8_t*>(this); }

  void require_ready() const {
    if (mark != kMark) throw Failure("an mbarrier has not been initialised, or was overwritten");
  }

  // Bytes that are expected count up, and those that have come count down.
  void update(uint32_t arrivals, int32_t more_bytes) {
    require_ready();
    if (arrivals > pending) throw Failure("an mbarrier gets more arrivals than it expects");
    pending -= arrivals, bytes += more_bytes;
    if (pending == 0 && bytes == 0) pending = expected, phase ^= 1;
  }

  uint64_t mark : 7, phase : 1, expected : 16, pending : 16;
  int64_t bytes : 24;
};
static_assert(sizeof(Mbarrier) == 8);

}  // namespace genai_ops::sim::ptx
