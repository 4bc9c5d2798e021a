// Picks a row of a tile table, for AMD and NVIDIA alike. These are pure functions.
#pragma once

#include <charconv>
#include <cmath>
#include <span>
#include <string_view>
#include <utility>

#include "gpu_ops/gemm/parts.h"

namespace genai_ops::gpu {

// The blocks along M and N that share their loads.
template <class Tile>
constexpr std::pair<int, int> cluster_of(const Tile& tile) {
  if constexpr (requires { tile.cluster_m; }) {
    return {tile.cluster_m, tile.cluster_n};
  } else {
    return {1, 1};
  }
}

// In whole clusters.
template <class Tile>
constexpr int64_t tile_count(const GemmShape& p, const Tile& tile) {
  const auto [down, across] = cluster_of(tile);
  return ceil_div(p.m, tile.m * down) * ceil_div(p.n, tile.n * across) * down * across * p.groups;
}

// The K after which a tile scales its sums or moves them to fp32, or 0 if it does neither.
template <class Tile>
constexpr int64_t summed_depth(const InputForm& form, const Tile& tile) {
  if constexpr (requires { tile.fast_accum; }) {
    if (is_fp8(form.x_dtype) && !tile.fast_accum) return tile.k;
  }
  return form.blocks.depth;
}

// The blocks that a unit holds at once, by an estimate of their shared memory and registers.
template <class Tile>
constexpr int64_t resident_blocks(const InputForm& form, const Tile& tile, const Machine& machine) {
  // A preshuffled weight goes straight to registers, and X then has two buffers.
  const int64_t shared_rows = tile.m + (form.keeps_layout ? tile.m : tile.n);
  const int64_t by_memory = machine.shared_bytes / bytes_of(form.x_dtype, shared_rows * tile.k);
  constexpr double kRegisterBytes = 512 << 10, kForAddresses = 32 << 10;
  const double sums = 4.0 * tile.m * tile.n * (form.blocks.depth ? 1.5 : 1);
  const double operands = 2.0 * bytes_of(form.x_dtype, (tile.m + tile.n) * tile.k);
  const int64_t by_registers = kRegisterBytes / (sums + operands + kForAddresses);
  return std::clamp<int64_t>(std::min(by_memory, by_registers), 1, machine.resident);
}

// An estimate of the clocks that the busiest unit takes, if each block takes `steps` of K. A large
// tile reads less for each product. A small one fills the last wave of blocks better, wastes less
// at the edges, and leaves room for other blocks, which run while it waits.
template <class Tile>
double cost(const GemmShape& p, const InputForm& form, const Tile& tile, int64_t steps,
            const Machine& machine, int64_t slices = 1) {
  const int64_t blocks = tile_count(p, tile) * slices, turns = ceil_div(blocks, machine.units);
  const double results = double(tile.m) * tile.n, products = results * tile.k;
  const int64_t depth = summed_depth(form, tile);
  const double math = products * bit_width(form.x_dtype) / 16 / machine.products +
                      (depth ? products / depth * machine.scale_clocks : 0);
  const double x_bytes = bytes_of(form.x_dtype, std::min<int64_t>(tile.m, p.m) * tile.k);
  const double w_bytes = bytes_of(form.w_dtype, std::min<int64_t>(tile.n, p.n) * tile.k);
  const double in_the_unit =
      (x_bytes + w_bytes / (form.keeps_layout ? 2 : 1)) * machine.byte_clocks;
  const auto [share_w, share_x] = cluster_of(tile);
  const double from_the_cache = (x_bytes / share_x + w_bytes / share_w) *
                                std::min<int64_t>(blocks, machine.units) * machine.cache_clocks;
  const double busy = std::sqrt(std::pow(math + in_the_unit, 2) + std::pow(from_the_cache, 2));
  const double waiting =
      steps * (machine.step_clocks + machine.stall * math) + results * machine.result_clocks;
  return turns * steps * busy + ceil_div(turns, resident_blocks(form, tile, machine)) * waiting;
}

// The cheapest row, and of equals the first. `steps_of` gives 0 for a row that cannot run the
// problem. The row named `choice` wins wherever it can run.
template <class Row, class StepsOf>
const Row* best_row(std::span<const Row> rows, const GemmShape& p, const InputForm& form,
                    const Machine& machine, std::string_view choice, const StepsOf& steps_of) {
  const Row* best = nullptr;
  double least = INFINITY;
  for (const Row& row : rows) {
    const int64_t steps = steps_of(row);
    if (!steps) continue;
    if (row.name == choice) return &row;
    const double clocks = cost(p, form, row.tile, steps, machine);
    if (clocks < least) best = &row, least = clocks;
  }
  return best;
}

// To read the operands once, with every unit at it.
constexpr double memory_cost(const GemmShape& p, const InputForm& form, const Machine& machine) {
  const double bytes = double(bytes_of(form.x_dtype, p.m) + bytes_of(form.w_dtype, p.n)) * p.most_k;
  return bytes * p.groups * machine.memory_clocks;
}

// To add up the slices of a split K.
constexpr double reduction_cost(const GemmShape& p, const Machine& machine, int64_t slices) {
  const double partial_sums = 2.0 * sizeof(float) * slices * p.m * p.n * p.groups;
  return slices == 1 ? 0 : partial_sums * machine.memory_clocks + machine.launch_clocks;
}

// The slices of K that would leave no unit idle.
template <class Tile>
constexpr int64_t most_slices(const GemmShape& p, const Tile& tile, const Machine& machine) {
  return std::clamp<int64_t>(machine.units / tile_count(p, tile), 1, 16);
}

// Into how many slices to split K for a tile. That gains nothing once memory sets the pace.
// `steps_in` gives the steps in each of so many slices, or 0 if the tile cannot split K so.
template <class Tile, class StepsIn>
int64_t best_slices(const GemmShape& p, const InputForm& form, const Tile& tile,
                    const Machine& machine, const StepsIn& steps_in) {
  const int64_t most = most_slices(p, tile, machine);
  int64_t best = 1;
  double least = INFINITY;
  for (int64_t slices = 1; slices <= most && most > 1; ++slices) {
    if (!steps_in(slices)) continue;
    const double gemm = cost(p, form, tile, steps_in(slices), machine, slices);
    const double clocks =
        std::max(gemm, memory_cost(p, form, machine)) + reduction_cost(p, machine, slices);
    if (clocks < least) best = slices, least = clocks;
  }
  return best;
}

template <class Row>
struct Plan {
  const Row* row = nullptr;
  int64_t slices = 1;
};

// The cheapest row and slices together, for kernels that take any K. `slices` is the count to use,
// or 0 to choose one. A unit that has no block takes no part in reading memory.
template <class Row, class Suits>
Plan<Row> best_plan(std::span<const Row> rows, const GemmShape& p, const InputForm& form,
                    const Machine& machine, int64_t slices, const Suits& suits) {
  Plan<Row> best;
  double least = INFINITY;
  for (const Row& row : rows) {
    if (!suits(row)) continue;
    const int64_t steps = ceil_div(p.most_k, row.tile.k);
    // Trying every count would take the host as long as the launch.
    int64_t count = std::min(slices ? slices : most_slices(p, row.tile, machine), steps);
    for (; count; count = slices ? 0 : count / 2) {
      const int64_t blocks = tile_count(p, row.tile) * count;
      const double memory =
          memory_cost(p, form, machine) * round_up(blocks, machine.units) / blocks;
      const double gemm = cost(p, form, row.tile, ceil_div(steps, count), machine, count);
      const double clocks =
          std::sqrt(gemm * gemm + memory * memory) + reduction_cost(p, machine, count);
      if (clocks < least) best = {&row, count}, least = clocks;
    }
  }
  return best;
}

// A caller's or a tuner's choice: a kernel's name, which leaves K whole, or that and "_split" and a
// count.
struct Choice {
  static constexpr std::string_view kSplit = "_split";

  explicit Choice(std::string_view text) : name(text.substr(0, text.rfind(kSplit))) {
    if (name == text) return;
    std::from_chars(text.begin() + name.size() + kSplit.size(), text.end(), slices);
    slices = std::clamp<int64_t>(slices, 1, INT16_MAX);
  }

  std::string_view name;
  int64_t slices = 1;
};

// Adds the choices for these rows to `names`.
template <class Row>
std::vector<std::string> choices(std::vector<std::string> names, std::span<const Row> rows) {
  for (const Row& row : rows) {
    names.push_back(row.name);
    if (row.tile.m > 64) continue;  // Problems for larger tiles fill the device.
    for (const char* slices : {"2", "4", "8"})
      names.push_back(row.name + std::string(Choice::kSplit) + slices);
  }
  return names;
}

// Whether the libraries' block-scaled kernels can take the scales, spread out to 1 x 128 for X and
// 128 x 128 for W.
constexpr bool has_whole_blocks(const GemmShape& p) {
  return p.blocks.depth % kGroupwiseSide == 0 &&
         (p.blocks.w_rows % kGroupwiseSide == 0 || p.blocks.w_rows >= p.n);
}
inline constexpr ScaleBlocks kGroupwiseBlocks{1, kGroupwiseSide, kGroupwiseSide};

}  // namespace genai_ops::gpu
