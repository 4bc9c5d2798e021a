#include "gpu_sim/ptx/machine.h"

#include <algorithm>
#include <cfenv>
#include <utility>

#include "gpu_sim/ptx/form.h"

namespace genai_ops::sim::ptx {
namespace {

constexpr uint32_t kWarpsInAGroup = 4;

uint64_t volume(Size size) { return uint64_t{size[0]} * size[1] * size[2]; }

Size place_in(Size size, uint64_t index) {
  return {uint32_t(index % size[0]), uint32_t(index / size[0] % size[1]),
          uint32_t(index / size[0] / size[1])};
}

// WGMMA's results may be given other names before they are awaited, and no more.
void require_awaited_sums(Warp& warp, const Instruction& instruction) {
  const Warpgroup& group = warp.block->warpgroups[warp.number / kWarpsInAGroup];
  if (group.in_flight.empty() || instruction.may_touch_sums) return;
  for (const Operand operand : instruction.operands) {
    if (warp.product_groups[operand.index] > group.awaited) {
      throw Failure("it uses the sums of a product that has not been waited for");
    }
  }
}

void end_lanes(Warp& warp, Mask lanes) {
  warp.alive &= ~lanes, warp.path->lanes &= ~lanes;
  for (const ThreadCopy& store : warp.stores.pending) {
    if (lanes >> store.lane & 1) throw Failure("a thread ends before TMA has read its results");
  }
}

// Until its lanes part, end, have to wait, or come to `stop`. Returns whether they got anywhere.
bool run_path(Warp& warp, const Program& program, uint32_t stop) {
  Path& path = *warp.path;
  for (bool has_moved = false;; has_moved = true) {
    if (path.next >= stop) return has_moved;
    const Instruction& instruction = program.code[path.next];
    Mask mask = path.lanes;
    if (instruction.guard) {
      const Mask guard = warp.predicate({instruction.guard, 0});
      mask &= instruction.is_guard_negated ? ~guard : guard;
    }
    try {
      if (!mask) {
        ++path.next;
      } else if (instruction.flow == Flow::branch && mask == path.lanes) {
        path.next = instruction.target;
      } else if (instruction.flow == Flow::branch) {
        path.lanes &= ~mask, ++path.next;
        return warp.paths.push_back({instruction.target, mask}), true;
      } else if (instruction.flow == Flow::exit) {
        return end_lanes(warp, mask), ++path.next, true;
      } else {
        if (instruction.needs != Instruction::Needs::any) {
          const Mask needed = instruction.needs == Instruction::Needs::all
                                  ? ~0u
                                  : warp[instruction.operands.back()][std::countr_zero(mask)];
          if (needed & warp.alive & ~path.lanes) return has_moved;
        }
        require_awaited_sums(warp, instruction);
        if (!instruction.model(warp, instruction, mask)) return has_moved;
        ++path.next;
      }
    } catch (const Failure& failure) {
      throw Failure(failure.what() + (", at `" + std::string(instruction.text.substr(0, 100))) +
                    "`");
    }
  }
}

// The lanes that are furthest back go first, and join those that they catch up with.
bool run_warp(Warp& warp, const Program& program) {
  std::vector<Path>& paths = warp.paths;
  bool has_moved = false;
  for (size_t i = 0; i < paths.size();) {
    warp.path = &paths[i];
    if (!run_path(warp, program, i + 1 < paths.size() ? paths[i + 1].next : UINT32_MAX)) {
      ++i;
      continue;
    }
    has_moved = true, i = 0;
    std::ranges::sort(paths, {}, &Path::next);
    for (size_t j = paths.size() - 1; j > 0; --j) {
      if (paths[j].next == paths[j - 1].next)
        paths[j - 1].lanes |= std::exchange(paths[j].lanes, 0);
    }
    std::erase_if(paths, [](const Path& path) { return !path.lanes; });
  }
  return has_moved;
}

bool run_warpgroups(Cluster& cluster, bool backwards) {
  const auto in_order = [&](size_t i, size_t count) { return backwards ? count - 1 - i : i; };
  const size_t groups = cluster.blocks[0].warpgroups.size(), all = groups * cluster.blocks.size();
  bool has_moved = false;
  for (size_t i = 0; i < all; ++i) {
    std::vector<Warp>& warps = cluster.blocks[in_order(i, all) / groups].warps;
    const size_t first = in_order(i, all) % groups * kWarpsInAGroup;
    const size_t count = std::min<size_t>(kWarpsInAGroup, warps.size() - first);
    for (bool moves = true; std::exchange(moves, false); has_moved |= moves) {
      for (size_t j = 0; j < count; ++j) {
        moves |= run_warp(warps[first + in_order(j, count)], cluster.launch.program);
      }
    }
  }
  return has_moved;
}

// Those for one of the barriers that warps are waiting at.
bool complete_copies(Cluster& cluster) {
  const auto first =
      std::ranges::find_first_of(cluster.copies, cluster.awaited, {}, &BarrierCopy::barrier);
  if (first == cluster.copies.end()) return false;
  const uint8_t* const barrier = first->barrier;
  std::erase_if(cluster.copies, [&](const BarrierCopy& copy) {
    return copy.barrier == barrier && (copy.complete(), true);
  });
  return true;
}

void run_cluster(Cluster& cluster, bool backwards) {
  do cluster.awaited.clear();
  while (run_warpgroups(cluster, backwards) || complete_copies(cluster));
  std::set<std::string_view> places;
  for (const Block& block : cluster.blocks) {
    for (const Warp& warp : block.warps) {
      for (const Path& path : warp.paths) {
        places.insert(cluster.launch.program.code[path.next].text.substr(0, 60));
      }
    }
  }
  if (!places.empty()) {
    std::string message = "warps wait for ever";
    for (const std::string_view place : places) message += ", at `" + std::string(place) + "`";
    throw Failure(message);
  }
  if (!cluster.copies.empty()) throw Failure("a block ends with a copy still on its way");
}

void start_block(Block& block, Register* registers) {
  const Launch& launch = block.cluster->launch;
  const Program& program = launch.program;
  const uint32_t threads = volume(launch.block), warps = (threads + kLanes - 1) / kLanes;
  block.shared.assign(program.dynamic_shared_start + launch.dynamic_shared_bytes, kStale);
  block.is_unfenced.assign(block.shared.size() / kChunk + 1, false);
  block.warpgroups.assign((warps + kWarpsInAGroup - 1) / kWarpsInAGroup, {});
  block.barriers = {}, block.acquired_maps.clear();
  block.warps.assign(warps, {});
  for (uint32_t i = 0; i < warps; ++i) {
    Warp& warp = block.warps[i];
    warp.block = &block, warp.number = i, warp.registers = registers + i * program.registers;
    warp.alive = ~0u >> (kLanes - std::min<uint32_t>(threads - i * kLanes, kLanes));
    warp.paths = {{0, warp.alive}}, warp.may_use_global_memory = !launch.may_start_early;
    for (const auto [index, of_lane] : program.specials) {
      for (int lane = 0; lane < kLanes; ++lane) warp[{index, 0}][lane] = of_lane(warp, lane);
    }
  }
}

template <int kAxis>
decltype(Program::Special::of_lane) along_an_axis(std::string_view name) {
#define GENAI_SPECIAL(own, value)                                          \
  if (name == own) {                                                       \
    return [](const Warp& warp, [[maybe_unused]] int lane) -> uint32_t {   \
      [[maybe_unused]] const Launch& launch = warp.block->cluster->launch; \
      return value;                                                        \
    };                                                                     \
  }
  GENAI_SPECIAL("%tid", place_in(launch.block, warp.number * kLanes + lane)[kAxis])
  GENAI_SPECIAL("%ntid", launch.block[kAxis])
  GENAI_SPECIAL("%ctaid", warp.block->id[kAxis])
  GENAI_SPECIAL("%nctaid", launch.grid[kAxis])
  GENAI_SPECIAL("%cluster_ctaid", warp.block->id_in_cluster[kAxis])
#undef GENAI_SPECIAL
  return nullptr;
}

}  // namespace

decltype(Program::Special::of_lane) special_register(std::string_view name) {
  if (name == "%laneid") return [](const Warp&, int lane) -> uint32_t { return lane; };
  if (name == "%cluster_ctarank") return [](const Warp& warp, int) { return warp.block->rank; };
  const std::string_view stem = name.substr(0, name.find('.'));
  if (name.ends_with(".x")) return along_an_axis<0>(stem);
  if (name.ends_with(".y")) return along_an_axis<1>(stem);
  return name.ends_with(".z") ? along_an_axis<2>(stem) : nullptr;
}

uint8_t* Block::shared_at(uint32_t address, uint32_t bytes, uint32_t alignment) {
  if (uint64_t{address} + bytes > shared.size())
    throw Failure("an access is outside shared memory");
  if (address % alignment) throw Failure("an access to shared memory is not aligned");
  return shared.data() + address;
}

void Block::require_fenced(uint32_t address, uint32_t bytes) const {
  if (std::memchr(&is_unfenced[address / kChunk], true, bytes / kChunk)) {
    throw Failure("it reads what a thread has written, without a fence.proxy.async after that");
  }
}

uint32_t Block::live_warps() const {
  return std::ranges::count_if(warps, [](const Warp& warp) { return warp.alive; });
}

void run(const Launch& launch) {
  const Program& program = launch.program;
  const uint64_t warps = (volume(launch.block) + kLanes - 1) / kLanes;
  // Like a GPU's, they start with whatever the last kernel left.
  static std::vector<Register> registers;
  const uint64_t files = warps * volume(launch.cluster);
  registers.resize(std::max(registers.size(), files * program.registers));
  for (uint64_t file = 0; file < files; ++file) {
    for (const auto [index, value] : program.constants) {
      std::ranges::fill(registers[file * program.registers + index].lanes, value);
    }
  }
  // A GPU keeps subnormals, whatever the caller has asked of the CPU.
  struct DefaultFloats {
    DefaultFloats() { std::fegetenv(&callers), std::fesetenv(FE_DFL_ENV); }
    ~DefaultFloats() { std::fesetenv(&callers); }
    std::fenv_t callers;
  } const floats;

  Size clusters;
  for (int axis = 0; axis < 3; ++axis) clusters[axis] = launch.grid[axis] / launch.cluster[axis];
  Cluster cluster{launch, std::vector<Block>(volume(launch.cluster)), {}, {}, {}};
  for (uint64_t i = 0; i < volume(clusters); ++i) {
    const Size place = place_in(clusters, launch.runs_backwards ? volume(clusters) - 1 - i : i);
    for (uint32_t rank = 0; rank < cluster.blocks.size(); ++rank) {
      Block& block = cluster.blocks[rank];
      block.cluster = &cluster, block.rank = rank;
      block.id = block.id_in_cluster = place_in(launch.cluster, rank);
      for (int axis = 0; axis < 3; ++axis) block.id[axis] += place[axis] * launch.cluster[axis];
      start_block(block, &registers[rank * warps * program.registers]);
    }
    cluster.barrier = {};
    run_cluster(cluster, i % 2);
  }
}

}  // namespace genai_ops::sim::ptx
