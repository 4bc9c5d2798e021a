// Asynchronous copies: cp.async and TMA. One into shared memory spoils its destination at once, and
// brings the data only when it is waited for. So being too early shows, on either side.
#include "gpu_sim/ptx/form.h"
#include "gpu_sim/ptx/mbarrier.h"
#include "gpu_sim/ptx/memory.h"
#include "gpu_sim/ptx/tensor_map.h"

namespace genai_ops::sim::ptx {
namespace {

// To, from, the bytes, and perhaps how many of them to read.
bool copy_async(Warp& warp, const Instruction& i, Mask mask) {
  for (; mask; mask &= mask - 1) {
    const int lane = std::countr_zero(mask);
    const uint32_t bytes = warp[i.operands[2]][lane], read = warp[i.operands.back()][lane];
    if (read > bytes) throw Failure("it reads more than it copies");
    uint8_t* const to = warp.block->shared_at(address_in(warp, i.operands[0], lane), bytes, bytes);
    const uint8_t* const from =
        read ? global_at(warp, address_in(warp, i.operands[1], lane), bytes, bytes == 4) : to;
    std::memset(to, kStale, bytes);
    warp.copies.pending.push_back({lane, warp.copies.groups[lane], [=] {
                                     std::memset(to, 0, bytes), std::memcpy(to, from, read);
                                   }});
  }
  return true;
}

template <ThreadCopies Warp::* kCopies>
bool commit(Warp& warp, const Instruction&, Mask mask) {
  for_lanes(mask, [&](int lane) { ++(warp.*kCopies).groups[lane]; });
  return true;
}

template <ThreadCopies Warp::* kCopies>
bool wait(Warp& warp, const Instruction& i, Mask mask) {
  ThreadCopies& copies = warp.*kCopies;
  std::erase_if(copies.pending, [&](const ThreadCopy& copy) {
    const bool is_due = copy.group + *warp[i.operands[0]] < copies.groups[copy.lane];
    return mask >> copy.lane & 1 && is_due && (copy.complete(), true);
  });
  return true;
}

bool wait_for_all(Warp& warp, const Instruction&, Mask mask) {
  std::erase_if(warp.copies.pending, [&](const ThreadCopy& copy) {
    return mask >> copy.lane & 1 && (copy.complete(), true);
  });
  return true;
}

// Each lane arrives once all of its copies so far have.
bool arrive_after_copies(Warp& warp, const Instruction& i, Mask mask) {
  std::vector<BarrierCopy>& copies = warp.block->cluster->copies;
  const auto barrier_of = [&](int lane) {
    return &Mbarrier::at(*warp.block, address_in(warp, i.operands[0], lane));
  };
  std::erase_if(warp.copies.pending, [&](const ThreadCopy& copy) {
    return mask >> copy.lane & 1 &&
           (copies.push_back({barrier_of(copy.lane)->place(), copy.complete}), true);
  });
  for (; mask; mask &= mask - 1) {
    Mbarrier* const barrier = barrier_of(std::countr_zero(mask));
    copies.push_back({barrier->place(), [=] { barrier->update(1, 0); }});
  }
  return true;
}

// A box of a tensor, and its place in shared memory.
struct Box {
  // The map's operand is followed by a coordinate for each of its ranks, which are the mode.
  Box(Warp& warp, const Instruction& i, int lane, size_t map_operand, uint32_t shared_address)
      : address(shared_address) {
    const uint64_t place = address_in(warp, i.operands[map_operand], lane);
    map = *reinterpret_cast<const TensorMap*>(global_at(warp, place, 64));
    if (!is_a_parameter(warp, place) &&
        !warp.block->acquired_maps.count(reinterpret_cast<void*>(place))) {
      throw Failure("a tensor map in global memory is used without a fence.proxy.tensormap");
    }
    if (!map.is_valid() || map.rank != uint32_t(i.mode))
      throw Failure("the tensor map is not valid");
    global_at(warp, map.address, kChunk);
    row_bytes = bytes = map.box[0] * map.element_bytes;
    for (uint32_t rank = 0; rank < map.rank; ++rank) {
      corner[rank] = warp[i.operands[map_operand + 1 + rank]][lane];
      if (rank) bytes *= map.box[rank];
    }
    if (int64_t{corner[0]} * map.element_bytes % kChunk) throw Failure("a box is not aligned");
    warp.block->shared_at(address, bytes, 128);
  }

  // Calls move(in shared memory, in the tensor, how many of the bytes lie within the tensor).
  template <class Move>
  void for_chunks(Block& block, const Move& move) const {
    for (uint32_t row = 0; row < bytes / row_bytes; ++row) {
      int64_t start = map.address, end = int64_t{map.sizes[0]} * map.element_bytes;
      for (uint32_t rank = 1, rest = row; rank < map.rank; rest /= map.box[rank++]) {
        const int64_t index = int64_t{corner[rank]} + rest % map.box[rank];
        start += index * map.strides[rank - 1];
        if (index < 0 || index >= map.sizes[rank]) end = 0;
      }
      for (uint32_t byte = 0; byte < row_bytes; byte += kChunk) {
        const int64_t along = int64_t{corner[0]} * map.element_bytes + byte;
        move(block.shared_at(swizzled(address + row * row_bytes + byte, map.swizzle_bytes), kChunk,
                             kChunk),
             reinterpret_cast<uint8_t*>(start + along),
             along < 0 ? 0 : std::clamp<int64_t>(end - along, 0, kChunk));
      }
    }
  }

  TensorMap map;
  int32_t corner[TensorMap::kMostRanks];
  uint32_t address, row_bytes, bytes;
};

// To, the map and its coordinates, the barrier, and then the blocks to multicast to.
template <bool kMulticasts>
bool load_box(Warp& warp, const Instruction& i, Mask mask) {
  Cluster& cluster = *warp.block->cluster;
  for (; mask; mask &= mask - 1) {
    const int lane = std::countr_zero(mask);
    const Box box(warp, i, lane, 1, address_in(warp, i.operands[0], lane));
    const uint32_t barrier_address = address_in(warp, i.operands[2 + i.mode], lane);
    Mask blocks =
        kMulticasts ? uint16_t(warp[i.operands[3 + i.mode]][lane]) : 1 << warp.block->rank;
    for (; blocks; blocks &= blocks - 1) {
      const size_t rank = std::countr_zero(blocks);
      if (rank >= cluster.blocks.size()) throw Failure("the cluster has no such block");
      Block* const block = &cluster.blocks[rank];
      Mbarrier* const barrier = &Mbarrier::at(*block, barrier_address);
      barrier->require_ready();
      std::memset(block->shared_at(box.address, box.bytes, kChunk), kStale, box.bytes);
      const auto complete = [=] {
        box.for_chunks(*block, [](uint8_t* to, const uint8_t* from, size_t inside) {
          if (inside == kChunk) return void(std::memcpy(to, from, kChunk));
          std::memset(to, 0, kChunk);
          if (inside) std::memcpy(to, from, inside);
        });
        barrier->update(0, -int32_t(box.bytes));
      };
      cluster.copies.push_back({barrier->place(), complete});
    }
  }
  return true;
}

// The map and its coordinates, and from where.
bool store_box(Warp& warp, const Instruction& i, Mask mask) {
  for (Block* const block = warp.block; mask; mask &= mask - 1) {
    const int lane = std::countr_zero(mask);
    const Box box(warp, i, lane, 0, address_in(warp, i.operands[1 + i.mode], lane));
    block->require_fenced(box.address, box.bytes);
    const auto complete = [=] {
      box.for_chunks(*block, [](const uint8_t* from, uint8_t* to, size_t inside) {
        if (inside) std::memcpy(to, from, inside);
      });
    };
    warp.stores.pending.push_back({lane, warp.stores.groups[lane], complete});
  }
  return true;
}

Model decode_bulk(Form& form, Instruction& i) {
  if (form.take("commit_group")) return commit<&Warp::stores>;
  if (form.take("wait_group")) return form.take("read") ? wait<&Warp::stores> : nullptr;
  i.mode = 1 + form.take_one({"1d", "2d", "3d", "4d", "5d"});
  if (!i.mode || !form.take_all({"tensor", "global"})) return nullptr;
  form.take("L2::cache_hint");
  if (form.take("bulk_group")) return form.take("shared::cta") ? store_box : nullptr;
  if (!form.take_all({"shared::cluster", "mbarrier::complete_tx::bytes"})) return nullptr;
  return form.take("multicast::cluster") ? load_box<true> : load_box<false>;
}

Model decode_copy(Form& form, Instruction& i) {
  if (!form.take("async")) return nullptr;
  if (form.take("bulk")) return decode_bulk(form, i);
  if (form.take("commit_group")) return commit<&Warp::copies>;
  if (form.take("wait_group")) return wait<&Warp::copies>;
  if (form.take("wait_all")) return wait_for_all;
  if (form.take("mbarrier")) {
    return form.take_all({"arrive", "noinc", "shared::cta", "b64"}) ? arrive_after_copies : nullptr;
  }
  form.take_one({"ca", "cg"}), form.take("L2::128B");
  return form.take_all({"shared", "global"}) ? copy_async : nullptr;
}

enum Field { kAddress, kSize, kStride };

// The map, a rank unless the field is the address, and the value.
bool replace_field(Warp& warp, const Instruction& i, Mask mask) {
  for_lanes(mask, [&](int lane) {
    uint8_t* const place = warp.block->shared_at(address_in(warp, i.operands[0], lane), 128, 128);
    TensorMap& map = *reinterpret_cast<TensorMap*>(place);
    const uint64_t rank = warp[i.operands[1]][lane], value = warp[i.operands.back()][lane];
    if (i.mode == kAddress) map.address = value;
    if (i.mode == kSize) map.sizes[rank] = value;
    if (i.mode == kStride) map.strides[rank] = value << (GENAI_OPS_CUDA_VERSION < 1205 ? 4 : 0);
  });
  return true;
}

bool publish_map(Warp& warp, const Instruction& i, Mask) {
  uint8_t* const to = global_at(warp, address_in(warp, i.operands[0], 0), 128);
  std::memcpy(to, warp.block->shared_at(address_in(warp, i.operands[1], 0), 128, 128), 128);
  return warp.block->acquired_maps.erase(to), true;
}

Model decode_tensor_map(Form& form, Instruction& i) {
  if (!form.take("shared::cta")) return nullptr;
  if (form.take("cp_fenceproxy")) {
    i.needs = Instruction::Needs::all;
    const bool is_known =
        form.take_all({"global", "tensormap::generic", "release", "gpu", "sync", "aligned"});
    return is_known ? publish_map : nullptr;
  }
  i.mode = form.take_one({"global_address", "global_dim", "global_stride"});
  form.take_one({"b32", "b64"});
  return i.mode >= 0 && form.take_all({"replace", "tile", "b1024"}) ? replace_field : nullptr;
}

}  // namespace

Decoders copy_decoders() {
  return {{"cp", decode_copy},
          {"tensormap", decode_tensor_map},
          {"prefetch", [](Form& form, Instruction&) -> Model {
             if (!form.take("tensormap")) return nullptr;
             return [](Warp&, const Instruction&, Mask) { return true; };
           }}};
}

}  // namespace genai_ops::sim::ptx
