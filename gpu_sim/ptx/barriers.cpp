// Where threads meet: in a warp, a block or a cluster, and at an mbarrier. Also fences.
#include <utility>

#include "gpu_sim/ptx/form.h"
#include "gpu_sim/ptx/mbarrier.h"
#include "gpu_sim/ptx/memory.h"

namespace genai_ops::sim::ptx {
namespace {

using Needs = Instruction::Needs;

bool nothing(Warp&, const Instruction&, Mask) { return true; }

enum Shuffle { kUp, kDown, kButterfly, kIndexed };

// d, perhaps p, a, b, c, and the members.
bool shuffle(Warp& warp, const Instruction& i, Mask mask) {
  const Operand* const in = &i.operands.back() - 3;
  const Register values = warp.registers[in[0].index];
  Mask in_range = 0;
  for_lanes(mask, [&](int lane) {
    const int b = warp[in[1]][lane] & 31, c = warp[in[2]][lane], segment = c >> 8 & 31;
    const int limit = (lane & segment) | (c & 31 & ~segment);
    const int sources[] = {lane - b, lane + b, lane ^ b, (lane & segment) | (b & ~segment)};
    const bool exists = i.mode == kUp ? sources[kUp] >= limit : sources[i.mode] <= limit;
    const int source = exists ? sources[i.mode] : lane;
    if (!(mask >> source & 1)) throw Failure("a lane asks one that is not there");
    warp[i.operands[0]][lane] = values.lanes[source], in_range |= Mask{exists} << lane;
  });
  if (i.operands.size() == 6) warp.set_predicate(i.operands[1], mask, in_range);
  return true;
}

bool ballot(Warp& warp, const Instruction& i, Mask mask) {
  const Mask votes = warp.predicate(i.operands[1]) & mask;
  for_lanes(mask, [&](int lane) { warp[i.operands[0]][lane] = votes; });
  return true;
}

bool elect(Warp& warp, const Instruction& i, Mask mask) {
  for_lanes(mask, [&](int lane) { warp[i.operands[0]][lane] = std::countr_zero(mask); });
  return warp.set_predicate(i.operands[1], mask, mask & -mask), true;
}

// Returns whether the round that a warp arrived in is over. Warps that have ended do not count.
bool has_passed(Barrier& barrier, int64_t& own_round, uint32_t warps) {
  if (barrier.round == own_round && barrier.arrived >= warps) barrier.arrived = 0, ++barrier.round;
  return barrier.round != own_round && (own_round = -1, true);
}

// The barrier's number, and perhaps a count of threads.
bool block_barrier(Warp& warp, const Instruction& i, Mask mask) {
  const int lane = std::countr_zero(mask);
  Barrier& barrier = warp.block->barriers.at(uint32_t(warp[i.operands[0]][lane]));
  const uint32_t warps = i.operands.size() > 1 ? uint32_t(warp[i.operands[1]][lane]) / kLanes
                                               : warp.block->live_warps();
  if (warp.barrier_round < 0) warp.barrier_round = barrier.round, ++barrier.arrived;
  return has_passed(barrier, warp.barrier_round, warps);
}

bool arrive_in_cluster(Warp& warp, const Instruction&, Mask) {
  Barrier& barrier = warp.block->cluster->barrier;
  return warp.cluster_round = barrier.round, ++barrier.arrived, true;
}

bool wait_in_cluster(Warp& warp, const Instruction&, Mask) {
  Cluster& cluster = *warp.block->cluster;
  uint32_t warps = 0;
  for (const Block& block : cluster.blocks) warps += block.live_warps();
  return has_passed(cluster.barrier, warp.cluster_round, warps);
}

bool initialise(Warp& warp, const Instruction& i, Mask mask) {
  for_lanes(mask, [&](int lane) {
    const uint16_t count = warp[i.operands[1]][lane];
    Mbarrier::at(*warp.block, address_in(warp, i.operands[0], lane)) = {Mbarrier::kMark, 0, count,
                                                                        count, 0};
  });
  return true;
}

// The state, which we never give, the barrier, and perhaps the bytes to expect.
bool arrive(Warp& warp, const Instruction& i, Mask mask) {
  for (; mask; mask &= mask - 1) {
    const int lane = std::countr_zero(mask);
    const auto [block, address] = place_in_cluster(warp, address_in(warp, i.operands[1], lane));
    Mbarrier::at(block, address).update(1, i.operands.size() > 2 ? warp[i.operands[2]][lane] : 0);
  }
  return true;
}

// It times out at once, so that a mere look completes no copy. Lanes that come straight back wait.
bool try_wait(Warp& warp, const Instruction& i, Mask mask) {
  Mask passed = 0;
  const Mbarrier* barrier = nullptr;
  for_lanes(mask, [&](int lane) {
    barrier = &Mbarrier::at(*warp.block, address_in(warp, i.operands[1], lane));
    barrier->require_ready();
    passed |= Mask{barrier->phase != warp[i.operands[2]][lane] % 2} << lane;
  });
  if (!passed && warp.path->timed_out == &i) {
    return warp.block->cluster->awaited.push_back(barrier->place()), false;
  }
  warp.path->timed_out = passed ? nullptr : &i;
  return warp.set_predicate(i.operands[0], mask, passed), true;
}

Model decode_mbarrier(Form& form, Instruction& i) {
  if (!form.take("b64") || form.take_one({"shared::cta", "shared::cluster"}) < 0) return nullptr;
  if (form.take("init")) return initialise;
  if (form.take("try_wait")) return form.take("parity") ? try_wait : nullptr;
  const bool has_no_state = i.text.find("_,") != std::string_view::npos;
  const size_t operands = 2 + form.take("expect_tx");
  return form.take("arrive") && has_no_state && i.operands.size() == operands ? arrive : nullptr;
}

// Every other access happens at once and in order, so only the fences between proxies have work.
Model decode_fence(Form& form, Instruction&) {
  if (form.take("mbarrier_init")) return form.take_all({"release", "cluster"}) ? nothing : nullptr;
  if (form.take("sc")) return form.take("gpu") ? nothing : nullptr;
  if (!form.take("proxy")) return nullptr;
  if (form.take("async")) {
    form.take("shared::cta");
    return [](Warp& warp, const Instruction&, Mask) {
      for (const uint32_t chunk : std::exchange(warp.unfenced, {}))
        warp.block->is_unfenced[chunk] = false;
      return true;
    };
  }
  if (!form.take_all({"tensormap::generic", "acquire", "gpu"})) return nullptr;
  return [](Warp& warp, const Instruction& i, Mask mask) {
    for_lanes(mask, [&](int lane) {
      const uint64_t address = address_in(warp, i.operands[0], lane);
      if (is_a_parameter(warp, address)) throw Failure("the map is not in global memory");
      // It reads nothing, and CUTLASS's own kernels give it null pointers.
      warp.block->acquired_maps.insert(reinterpret_cast<const void*>(address));
    });
    return true;
  };
}

}  // namespace

Decoders barrier_decoders() {
  return {
      {"shfl",
       [](Form& form, Instruction& i) -> Model {
         i.needs = Needs::members, i.mode = form.take_one({"up", "down", "bfly", "idx"});
         return form.take_all({"sync", "b32"}) && i.mode >= 0 ? shuffle : nullptr;
       }},
      {"vote",
       [](Form& form, Instruction& i) -> Model {
         i.needs = Needs::members;
         return form.take_all({"sync", "ballot", "b32"}) ? ballot : nullptr;
       }},
      {"elect",
       [](Form& form, Instruction& i) -> Model {
         i.needs = Needs::members;
         return form.take("sync") ? elect : nullptr;
       }},
      {"bar",
       [](Form& form, Instruction& i) -> Model {
         const bool is_a_warps = form.take("warp");
         i.needs = is_a_warps ? Needs::members : Needs::all;
         return !form.take("sync") ? nullptr : is_a_warps ? nothing : block_barrier;
       }},
      {"barrier",
       [](Form& form, Instruction& i) -> Model {
         i.needs = Needs::all;
         if (!form.take_all({"cluster", "aligned"})) return nullptr;
         if (form.take("wait")) return wait_in_cluster;
         return form.take("relaxed"), form.take("arrive") ? arrive_in_cluster : nullptr;
       }},
      {"mbarrier", decode_mbarrier},
      {"fence", decode_fence},
      {"membar",
       [](Form& form, Instruction&) -> Model { return form.take("gl") ? nothing : nullptr; }},
      {"griddepcontrol",
       [](Form& form, Instruction&) -> Model {
         if (!form.take("wait")) return form.take("launch_dependents") ? nothing : nullptr;
         return
             [](Warp& warp, const Instruction&, Mask) { return warp.may_use_global_memory = true; };
       }},
      {"setmaxnreg",
       [](Form& form, Instruction& i) -> Model {
         i.needs = Needs::all, form.take_one({"inc", "dec"});
         return form.take_all({"sync", "aligned", "u32"}) ? nothing : nullptr;
       }},
  };
}

}  // namespace genai_ops::sim::ptx
