// The state spaces. Global memory is the host's, and the parameters lie in it too.
#pragma once

#include "gpu_sim/ptx/machine.h"

namespace genai_ops::sim::ptx {

inline uint64_t address_in(Warp& warp, Operand operand, int lane) {
  return warp[operand][lane] + operand.offset;
}

// `is_scalar` is for one element of a tensor.
uint8_t* global_at(const Warp& warp, uint64_t address, uint32_t alignment, bool is_scalar = false);
bool is_a_parameter(const Warp& warp, uint64_t address);

// An address in the cluster's shared memory is in the warp's own block, unless mapa has made it.
struct SharedPlace {
  Block& block;
  uint32_t address;
};
SharedPlace place_in_cluster(const Warp& warp, uint32_t address);

// For a store by a thread.
void mark_unfenced(Warp& warp, uint32_t address);

}  // namespace genai_ops::sim::ptx
