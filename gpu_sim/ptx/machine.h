// Runs a kernel, one cluster of blocks at a time.
//
// A warpgroup runs as far as it can before the next one starts, first to last in even clusters and
// last to first in odd ones, and so do its warps. They then drift as far apart as barriers allow.
// A copy arrives only when nothing else can go on, so a missing wait shows.
#pragma once

#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <functional>
#include <set>
#include <span>

#include "gpu_sim/ptx/program.h"

namespace genai_ops::sim::ptx {

using Size = std::array<uint32_t, 3>;

struct Launch {
  const Program& program;
  Size grid, block, cluster;
  uint32_t dynamic_shared_bytes;
  std::span<uint8_t> parameters;
  bool may_start_early;  // Before the kernel ahead of it has ended.
  bool runs_backwards;   // From the last cluster to the first.
};

// Throws a Failure. One thread at a time may call it.
void run(const Launch& launch);

// The rest is for the models.

// A value for each lane. A predicate is a Mask in the first.
struct alignas(64) Register {
  uint64_t lanes[kLanes];
};

template <class T>
T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(uint32_t(bits));
  } else {
    return T(bits);
  }
}

// An integer is extended by its sign, as one that is loaded into a wider register must be.
template <class T>
uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<uint32_t>(value);
  } else {
    return value;
  }
}

template <class Body>
void for_lanes(Mask mask, const Body& body) {
  if (mask == ~0u) {
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) body(lane);
  } else {
    for (; mask; mask &= mask - 1) body(std::countr_zero(mask));
  }
}

// What shared memory holds before it is written: NaN in every float type.
inline constexpr uint8_t kStale = 0xFF;

// A cp.async, or a TMA store, that its thread has yet to wait for.
struct ThreadCopy {
  int lane;
  uint32_t group;
  std::function<void()> complete;
};

struct ThreadCopies {
  std::vector<ThreadCopy> pending;
  uint32_t groups[kLanes] = {};  // That each lane has committed.
};

// Lanes that are at the same instruction.
struct Path {
  uint32_t next;
  Mask lanes;
  const Instruction* timed_out = nullptr;  // The mbarrier.try_wait that last gave false.
};

struct Block;

struct Warp {
  uint64_t* operator[](Operand operand) { return registers[operand.index].lanes; }
  Mask predicate(Operand operand) { return *(*this)[operand]; }
  void set_predicate(Operand operand, Mask mask, Mask values) {
    *(*this)[operand] = (predicate(operand) & ~mask) | (values & mask);
  }

  Block* block;
  uint32_t number;  // In its block.
  Register* registers;
  std::vector<Path> paths;
  Path* path;  // The one that is running.
  Mask alive;
  bool may_use_global_memory;

  // A barrier's count of completions when this warp arrived, while it waits there.
  int64_t barrier_round = -1, cluster_round = -1;
  // Where it waits for its warpgroup, and whether they have all been there.
  const Instruction* meeting = nullptr;
  bool has_met = false;

  ThreadCopies copies, stores;
  // For each register, the number of the last group of products that writes it.
  std::vector<uint32_t> product_groups;
  // Chunks of shared memory that it has written, and not yet shown to TMA and WGMMA.
  std::vector<uint32_t> unfenced;
};

struct Barrier {
  uint32_t arrived = 0;
  int64_t round = 0;
};

inline constexpr uint32_t kChunk = 16;

// What a product has read from shared memory. It must stay the same until the product is awaited.
struct ProductInputs {
  uint32_t group;
  std::vector<uint32_t> addresses;
  std::vector<uint8_t> chunks;
};

struct Warpgroup {
  std::deque<ProductInputs> in_flight;
  uint32_t committed = 0, awaited = 0;
};

struct Cluster;

struct Block {
  // Throws unless all of the bytes exist, and are aligned to `alignment`.
  uint8_t* shared_at(uint32_t address, uint32_t bytes, uint32_t alignment);
  // For a read by TMA or WGMMA.
  void require_fenced(uint32_t address, uint32_t bytes) const;
  uint32_t live_warps() const;

  Cluster* cluster;
  Size id, id_in_cluster;
  uint32_t rank;
  std::vector<uint8_t> shared, is_unfenced;  // The second has a flag for each chunk.
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<Barrier, 16> barriers;
  std::set<const void*> acquired_maps;
};

// One that ends by telling an mbarrier.
struct BarrierCopy {
  const uint8_t* barrier;
  std::function<void()> complete;
};

struct Cluster {
  const Launch& launch;
  std::vector<Block> blocks;
  Barrier barrier;
  std::vector<BarrierCopy> copies;
  std::vector<const uint8_t*> awaited;  // The mbarriers that warps are waiting at.
};

}  // namespace genai_ops::sim::ptx
