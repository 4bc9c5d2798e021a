// TMA's instructions, for matrices that are described as rows of bytes.
#pragma once

#include "cutlass_ops/hopper/work.h"
#include "gpu_ops/platform.h"

namespace genai_ops::cutlass_ops::tma {

GENAI_DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// For a map that a kernel has written, before this thread first uses it.
GENAI_DEVICE void acquire(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
  // The assembler lets the next copy pass that fence, and find an earlier call's map in its cache.
  // Triton waits in the same way.
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// To the same place in the first `kBlocks` of the cluster. Each one's barrier counts the bytes.
template <int kBlocks>
GENAI_DEVICE void load(uint32_t to, const TensorMap& map, uint32_t byte, uint32_t row,
                       uint32_t barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
        "l"(&map), "r"(byte), "r"(row), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&map), "r"(byte), "r"(row), "r"(barrier), "h"(uint16_t((1 << kBlocks) - 1))
        : "memory");
  }
}

// Each thread that wrote to shared memory calls this before TMA reads it.
GENAI_DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

GENAI_DEVICE void store(const TensorMap& map, uint32_t byte, uint32_t row, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
      "r"(byte), "r"(row), "r"(from)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until all but this thread's latest stores have read their shared memory.
template <int kLatest>
GENAI_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kLatest) : "memory");
}

// Where a byte of a box lies, from an address that is aligned to 1024.
constexpr uint32_t swizzled(uint32_t offset, uint32_t row_bytes) {
  return offset ^ (offset >> 3 & row_bytes - 16);
}

}  // namespace genai_ops::cutlass_ops::tma
