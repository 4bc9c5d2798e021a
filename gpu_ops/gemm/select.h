// Picks a row of a tile table, for AMD and NVIDIA alike. These are pure functions.
#pragma once

#include <cmath>
#include <span>
#include <string_view>

#include "gpu_ops/gemm/parts.h"

namespace genai_ops::gpu {

template <class Tile>
constexpr int64_t tile_count(const GemmShape& p, const Tile& tile) {
  return ceil_div(p.m, tile.m) * ceil_div(p.n, tile.n) * p.groups;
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
  const double math = products * bit_width(form.x_dtype) / 16 / machine.products +
                      (form.blocks.depth ? products / form.blocks.depth * machine.scale_clocks : 0);
  const double x_bytes = bytes_of(form.x_dtype, std::min<int64_t>(tile.m, p.m) * tile.k);
  const double w_bytes = bytes_of(form.w_dtype, std::min<int64_t>(tile.n, p.n) * tile.k);
  const double in_the_unit =
      (x_bytes + w_bytes / (form.keeps_layout ? 2 : 1)) * machine.byte_clocks;
  const double from_the_cache =
      (x_bytes + w_bytes) * std::min<int64_t>(blocks, machine.units) * machine.cache_clocks;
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

// Into how many slices to split K, where the tiles alone would leave units idle. That takes a
// second launch, and gains nothing once memory sets the pace. `steps_in` gives the steps in each of
// so many slices, or 0 if the tile cannot split K so.
template <class Tile, class StepsIn>
int64_t best_slices(const GemmShape& p, const InputForm& form, const Tile& tile,
                    const Machine& machine, const StepsIn& steps_in) {
  constexpr int64_t kMostSlices = 16;
  const int64_t most = std::min(machine.units / tile_count(p, tile), kMostSlices);
  if (most < 2) return 1;
  const double bytes = double(bytes_of(form.x_dtype, p.m) + bytes_of(form.w_dtype, p.n)) * p.most_k;
  const auto clocks_in = [&](int64_t slices) {
    const double memory = bytes * p.groups * machine.memory_clocks;
    const double gemm = std::max(cost(p, form, tile, steps_in(slices), machine, slices), memory);
    const double partial_sums = 2.0 * sizeof(float) * slices * p.m * p.n * p.groups;
    return slices == 1 ? gemm : gemm + partial_sums * machine.memory_clocks + machine.launch_clocks;
  };
  int64_t best = 1;
  double least = clocks_in(1);
  for (int64_t slices = 2; slices <= most; ++slices) {
    if (!steps_in(slices)) continue;
    if (const double clocks = clocks_in(slices); clocks < least) best = slices, least = clocks;
  }
  return best;
}

// Whether the libraries' block-scaled kernels can take the scales, spread out to 1 x 128 for X and
// 128 x 128 for W.
constexpr bool has_whole_blocks(const GemmShape& p) {
  return p.blocks.depth % kGroupwiseSide == 0 &&
         (p.blocks.w_rows % kGroupwiseSide == 0 || p.blocks.w_rows >= p.n);
}
inline constexpr ScaleBlocks kGroupwiseBlocks{1, kGroupwiseSide, kGroupwiseSide};

}  // namespace genai_ops::gpu
