// Models of the AMDGPU intrinsics, but for MFMA. intrinsics.py says which arguments each is given.
#include <bit>
#include <cstring>

#include "gpu_sim/fp8.h"
#include "gpu_sim/machine.h"

namespace genai_ops::sim {
namespace {

// A buffer's descriptor, as the hardware lays it out.
struct Buffer {
  uint64_t base : 48, stride : 16;
  uint32_t bytes, format;
};

// A raw buffer checks each dword: past the end, a load gives 0 and a store is dropped. The scalar
// offset takes no part in the check.
template <class Move>
void for_bytes_in_range(const Buffer& buffer, uint32_t offset, uint32_t scalar_offset,
                        uint32_t bytes, Move move) {
  if (buffer.stride) fail("buffers with a stride have no model");
  if (offset >= buffer.bytes) return;
  const uint32_t left = buffer.bytes - offset, inside = left >= bytes ? bytes : left / 4 * 4;
  uint8_t* const address =
      reinterpret_cast<uint8_t*>(uint64_t{buffer.base} + offset + scalar_offset);
  // Hardware allows some such accesses, but more slowly, and we mean to make none.
  if (reinterpret_cast<uintptr_t>(address) % std::min(std::bit_floor(bytes), 16u)) {
    fail("a buffer access is not aligned");
  }
  move(address, inside);
}

struct Exchange {
  void* result;
  const void* value;
  uint32_t bytes_or_lane;
};

Exchange& exchange_of(const Lane* lane) { return *static_cast<Exchange*>(lane->operands); }

}  // namespace

extern "C" {

void sim_thread_id(uint32_t* result, int axis) { *result = this_lane->id[axis]; }
void sim_block_id(uint32_t* result, int axis) { *result = dispatch.block_id[axis]; }
void sim_barrier() { barrier(); }
void sim_trap() { fail("the kernel trapped"); }

// The start of the hidden arguments of code object 5 and later.
void sim_hidden_arguments(const void** result) {
  static struct {
    Size blocks;
    uint16_t threads[3], rest[119];
  } hidden;
  hidden.blocks = dispatch.grid;
  std::copy_n(dispatch.block.begin(), 3, hidden.threads);
  *result = &hidden;
}

// The start of HSA's dispatch packet.
void sim_dispatch_packet(const void** result) {
  static struct {
    uint16_t header[2], threads[3], reserved;
    uint32_t all_threads[3], rest[10];
  } packet;
  for (int axis = 0; axis < 3; ++axis) {
    packet.threads[axis] = dispatch.block[axis];
    packet.all_threads[axis] = dispatch.block[axis] * dispatch.grid[axis];
  }
  *result = &packet;
}

void sim_count_lower_lanes(uint32_t* result, const uint32_t* mask, const uint32_t* sum, int first) {
  const uint64_t lower = (uint64_t{1} << this_lane->number) - 1;
  *result = *sum + std::popcount(*mask & uint32_t(lower >> first));
}

void sim_read_first_lane(void* result, const void* value, uint32_t bytes, const void* site) {
  Exchange exchange{result, value, bytes};
  meet(
      [](Wave wave) {
        const void* first = nullptr;
        for (const Lane* lane : wave) {
          if (!lane) continue;
          const Exchange& own = exchange_of(lane);
          if (!first) first = own.value;
          std::memcpy(own.result, first, own.bytes_or_lane);
        }
      },
      site, &exchange);
}

void sim_ballot(void* result, const uint8_t* holds, uint32_t bytes, const void* site) {
  Exchange exchange{result, holds, bytes};
  meet(
      [](Wave wave) {
        uint64_t bits = 0;
        for (const Lane* lane : wave) {
          if (lane)
            bits |= uint64_t(*static_cast<const uint8_t*>(exchange_of(lane).value) & 1)
                    << lane->number;
        }
        for (const Lane* lane : wave) {
          if (lane) std::memcpy(exchange_of(lane).result, &bits, exchange_of(lane).bytes_or_lane);
        }
      },
      site, &exchange);
}

// A lane that is not active gives 0.
void sim_permute(uint32_t* result, const uint32_t* address, const uint32_t* value,
                 const void* site) {
  Exchange exchange{result, value, *address / 4 % gpu::kWave};
  meet(
      [](Wave wave) {
        for (const Lane* lane : wave) {
          if (!lane) continue;
          const Lane* const source = wave[exchange_of(lane).bytes_or_lane];
          *static_cast<uint32_t*>(exchange_of(lane).result) =
              source ? *static_cast<const uint32_t*>(exchange_of(source).value) : 0;
        }
      },
      site, &exchange);
}

// Each byte of the selector picks one of the eight bytes, a sign, or a constant.
void sim_pick_bytes(uint32_t* result, const uint32_t* high, const uint32_t* low,
                    const uint8_t* selector) {
  const uint64_t bytes = uint64_t{*high} << 32 | *low;
  *result = 0;
  for (int i = 0; i < 4; ++i) {
    const int pick = selector[i];
    const uint8_t byte = pick < 8    ? bytes >> 8 * pick
                         : pick < 12 ? -(bytes >> (16 * (pick - 8) + 15) & 1)
                                     : -(pick > 12);
    *result |= uint32_t{byte} << 8 * i;
  }
}

void sim_make_buffer(Buffer* result, const uint64_t* base, const uint16_t* stride,
                     const uint32_t* bytes, const uint32_t* format) {
  *result = {*base & 0xFFFFFFFFFFFF, *stride, *bytes, *format};
}

void sim_load(void* result, const Buffer* buffer, const uint32_t* offset,
              const uint32_t* scalar_offset, uint32_t bytes) {
  std::memset(result, 0, bytes);
  for_bytes_in_range(
      *buffer, *offset, *scalar_offset, bytes,
      [&](const uint8_t* from, uint32_t count) { std::memcpy(result, from, count); });
}

// The wave's lanes fill adjacent places from the first lane's address on.
void sim_load_to_lds(const Buffer* buffer, uint8_t* const* lds, const uint32_t* bytes,
                     const uint32_t* offset, const uint32_t* scalar_offset,
                     const uint32_t* constant_offset, const void* site) {
  if (*constant_offset || (*bytes != 4 && *bytes != 16)) fail("this load to LDS has no model");
  uint8_t* first;
  sim_read_first_lane(&first, lds, sizeof(first), site);
  sim_load(first + this_lane->number * *bytes, buffer, offset, scalar_offset, *bytes);
}

void sim_store(const void* value, const Buffer* buffer, const uint32_t* offset,
               const uint32_t* scalar_offset, uint32_t bytes) {
  for_bytes_in_range(*buffer, *offset, *scalar_offset, bytes,
                     [&](uint8_t* to, uint32_t count) { std::memcpy(to, value, count); });
}

void sim_widen_fp8(float* result, const uint8_t* codes, const uint32_t* byte) {
  *result = kFp8Values[codes[*byte]];
}

void sim_narrow_to_fp8(uint8_t* result, const float* a, const float* b, const uint32_t* old,
                       const uint8_t* into_high_half) {
  std::memcpy(result, old, 4);
  result += 2 * (*into_high_half & 1);
  result[0] = nearest_fp8(*a), result[1] = nearest_fp8(*b);
}

}  // extern "C"
}  // namespace genai_ops::sim
