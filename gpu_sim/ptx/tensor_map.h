// What the stand-in driver puts in a tensor map. The real layout is not public.
#pragma once

#include <cstdint>

namespace genai_ops::sim::ptx {

struct [[gnu::may_alias]] TensorMap {
  static constexpr int kMostRanks = 5;
  static constexpr uint32_t kMark = 0x70414D54;

  // Whether it meets the requirements that cuda.h lists.
  bool is_valid() const {
    bool holds = mark == kMark && address && address % 16 == 0 && box[0] * element_bytes % 16 == 0;
    for (uint32_t i = 0; i < rank && holds; ++i) {
      holds = sizes[i] > 0 && box[i] > 0 && box[i] <= 256 &&
              (i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < uint64_t{1} << 40));
    }
    return holds;
  }

  uint64_t address;
  uint64_t unused;  // Callers clear a bit of it, against a fault in the real driver.
  uint64_t strides[kMostRanks - 1];
  uint32_t sizes[kMostRanks], box[kMostRanks];
  uint32_t mark, rank, element_bytes;
  uint32_t swizzle_bytes;  // Or 0.
};
static_assert(sizeof(TensorMap) <= 128);

// A swizzle moves chunks of 16 bytes within its width, by bits 7 and up of their address.
constexpr uint32_t swizzled(uint32_t address, uint32_t swizzle_bytes) {
  return swizzle_bytes ? address ^ address / 128 % (swizzle_bytes / 16) * 16 : address;
}

}  // namespace genai_ops::sim::ptx
