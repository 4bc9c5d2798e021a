// Loads, stores, atomics and addresses.
#include "gpu_sim/ptx/memory.h"

#include "gpu_sim/ptx/form.h"
#include "gpu_sim/ptx/lanewise.h"

namespace genai_ops::sim::ptx {
namespace {

enum Space { kGeneric = -1, kGlobal, kShared, kParameter };

// Where shared memory lies among generic addresses. The host has none up here.
constexpr uint64_t kSharedWindow = uint64_t{0x5A5A} << 48;
constexpr int kRankShift = 24;

Space take_space(Form& form) {
  return form.take("shared::cta") ? kShared : Space(form.take_one({"global", "shared", "param"}));
}

// The instruction's mode is its space.
uint8_t* at(Warp& warp, const Instruction& i, uint64_t address, uint32_t bytes, bool is_scalar,
            bool writes) {
  if (i.mode == kParameter) {
    const std::span<uint8_t> parameters = warp.block->cluster->launch.parameters;
    if (address + bytes > parameters.size()) throw Failure("an access is outside the parameters");
    return &parameters[address];
  }
  if (i.mode != kShared && address >> 32 != kSharedWindow >> 32) {
    return global_at(warp, address, bytes, is_scalar);
  }
  uint8_t* const place = warp.block->shared_at(address, bytes, bytes);
  if (writes) mark_unfenced(warp, address);
  return place;
}

template <class T>
bool load(Warp& warp, const Instruction& i, Mask mask) {
  const size_t count = i.operands.size() - 1;
  for_lanes(mask, [&](int lane) {
    const uint64_t address = address_in(warp, i.operands[count], lane);
    const uint8_t* const from = at(warp, i, address, count * sizeof(T), count == 1, false);
    for (size_t j = 0; j < count; ++j) {
      T value;
      std::memcpy(&value, from + j * sizeof(T), sizeof(T));
      warp[i.operands[j]][lane] = to_bits(value);
    }
  });
  return true;
}

template <class T>
bool store(Warp& warp, const Instruction& i, Mask mask) {
  const size_t count = i.operands.size() - 1;
  for (; mask; mask &= mask - 1) {
    const int lane = std::countr_zero(mask);
    const uint64_t address = address_in(warp, i.operands[0], lane);
    uint8_t* const to = at(warp, i, address, count * sizeof(T), count == 1, true);
    for (size_t j = 0; j < count; ++j) {
      const T value = warp[i.operands[j + 1]][lane];
      std::memcpy(to + j * sizeof(T), &value, sizeof(T));
    }
  }
  return true;
}

// Caches have no model, so hints to them change nothing.
Model decode_access(bool stores, Form& form, Instruction& i) {
  i.mode = take_space(form);
  form.take_one({"volatile", "nc", "cg"}), form.take("L2::128B"), form.take_one({"v2", "v4"});
  return with_bits(form.take_last(),
                   [&]<class T>(T) -> Model { return stores ? store<T> : load<T>; });
}

// `Function` gets the old value, the first operand and the last.
template <class T, class Function>
bool atomic(Warp& warp, const Instruction& i, Mask mask) {
  for (; mask; mask &= mask - 1) {
    const int lane = std::countr_zero(mask);
    uint8_t* const place =
        at(warp, i, address_in(warp, i.operands[1], lane), sizeof(T), true, true);
    T old;
    std::memcpy(&old, place, sizeof(T));
    const T value = Function{}(old, T(warp[i.operands[2]][lane]), T(warp[i.operands.back()][lane]));
    std::memcpy(place, &value, sizeof(T));
    warp[i.operands[0]][lane] = to_bits(old);
  }
  return true;
}

template <class T>
Model atomic_of(int kind) {
  const auto add = [](T old, T value, T) { return T(uint64_t(old) + value); };
  const auto max = [](T old, T value, T) { return std::max(old, value); };
  const auto swap = [](T old, T expected, T value) { return old == expected ? value : old; };
  const Model models[] = {nullptr, atomic<T, decltype(add)>, atomic<T, decltype(max)>,
                          atomic<T, decltype(swap)>};
  return models[kind + 1];
}

Model decode_address(Form& form, Instruction& i) {
  const bool is_from_generic = form.take("to");
  const Space space = take_space(form);
  if (!form.take("u64")) return nullptr;
  if (space == kGlobal) return lanewise(i, [](uint64_t a) { return a; });
  if (space == kShared && is_from_generic) return lanewise(i, [](uint32_t a) { return a; });
  if (space == kShared) return lanewise(i, [](uint32_t a) { return kSharedWindow + a; });
  if (space != kParameter || is_from_generic) return nullptr;
  return [](Warp& warp, const Instruction& own, Mask mask) {
    const uint64_t start =
        reinterpret_cast<uint64_t>(warp.block->cluster->launch.parameters.data());
    for_lanes(mask, [&](int lane) {
      warp[own.operands[0]][lane] = start + address_in(warp, own.operands[1], lane);
    });
    return true;
  };
}

// Matrices of 8 by 8 halves. Lanes 8 * i and on give the addresses of matrix i's rows. Lane l has
// halves 2 * (l % 4) and the next of row l / 4, or with a mode of 1, of that column.
template <bool kStores>
bool move_matrices(Warp& warp, const Instruction& i, Mask) {
  const size_t count = i.operands.size() - 1;
  uint8_t* rows[kLanes];
  for (size_t row = 0; row < 8 * count; ++row) {
    const uint32_t address = address_in(warp, i.operands[kStores ? 0 : count], row);
    rows[row] = warp.block->shared_at(address, kChunk, kChunk);
    if (kStores) mark_unfenced(warp, address);
  }
  for (size_t matrix = 0; matrix < count; ++matrix) {
    uint64_t* const values = warp[i.operands[matrix + kStores]];
    for (int half = 0; half < 2 * kLanes; ++half) {
      const int down = half / 8, along = half % 8;
      uint8_t* const in_memory =
          rows[8 * matrix + (i.mode ? along : down)] + 2 * (i.mode ? down : along);
      uint8_t* const in_lane = reinterpret_cast<uint8_t*>(values + half / 2) + half % 2 * 2;
      std::memcpy(kStores ? in_memory : in_lane, kStores ? in_lane : in_memory, 2);
    }
  }
  return true;
}

template <bool kStores>
Model decode_matrices(Form& form, Instruction& i) {
  i.needs = Instruction::Needs::all, i.mode = form.take("trans");
  form.take_one({"x1", "x2", "x4"});
  const bool is_known =
      form.take_all({"sync", "aligned", "m8n8", "b16"}) && take_space(form) == kShared;
  return is_known ? move_matrices<kStores> : nullptr;
}

}  // namespace

bool is_a_parameter(const Warp& warp, uint64_t address) {
  const std::span<uint8_t> parameters = warp.block->cluster->launch.parameters;
  return address - reinterpret_cast<uint64_t>(parameters.data()) < parameters.size();
}

uint8_t* global_at(const Warp& warp, uint64_t address, uint32_t alignment, bool is_scalar) {
  // A tensor on the host may start at an odd address. The core refuses such a one on a GPU.
  if (address & (alignment - 1) && !(is_scalar && address % 2)) {
    throw Failure("an access to global memory is not aligned");
  }
  if (!warp.may_use_global_memory && !is_a_parameter(warp, address)) {
    throw Failure("it uses global memory before waiting for the kernel ahead of it");
  }
  if (address < 4096) throw Failure("it follows a null pointer");
  return reinterpret_cast<uint8_t*>(address);
}

SharedPlace place_in_cluster(const Warp& warp, uint32_t address) {
  std::vector<Block>& blocks = warp.block->cluster->blocks;
  const uint32_t rank = address >> kRankShift ? (address >> kRankShift) - 1 : warp.block->rank;
  if (rank >= blocks.size()) throw Failure("the cluster has no such block");
  if (!blocks[rank].live_warps()) throw Failure("it uses the memory of a block that has ended");
  return {blocks[rank], address % (1 << kRankShift)};
}

void mark_unfenced(Warp& warp, uint32_t address) {
  if (!std::exchange(warp.block->is_unfenced[address / kChunk], true)) {
    warp.unfenced.push_back(address / kChunk);
  }
}

Decoders memory_decoders() {
  return {
      {"ld", [](Form& form, Instruction& i) { return decode_access(false, form, i); }},
      {"st", [](Form& form, Instruction& i) { return decode_access(true, form, i); }},
      {"atom",
       [](Form& form, Instruction& i) {
         i.mode = take_space(form);
         const int kind = form.take_one({"add", "max", "cas"});
         return with_integer(form.take_last(), [&]<class T>(T) { return atomic_of<T>(kind); });
       }},
      {"cvta", decode_address},
      {"mapa",
       [](Form& form, Instruction& i) -> Model {
         if (!form.take_all({"shared::cluster", "u32"})) return nullptr;
         return lanewise(i, [](uint32_t address, uint32_t rank) {
           return (rank + 1) << kRankShift | address % (1 << kRankShift);
         });
       }},
      {"ldmatrix", decode_matrices<false>},
      {"stmatrix", decode_matrices<true>},
  };
}

}  // namespace genai_ops::sim::ptx
