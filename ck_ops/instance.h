// An instance is one CK pipeline with one tile. The build makes one from each row of tiles/*.toml.
#pragma once

#include <span>

#include "ck_ops/work.h"

namespace genai_ops::ck_ops {

// The tables of tiles/*.toml. docs/amd.md says which problems each takes.
enum class Family : int32_t {
  rowwise,
  preshuffled,
  blockwise,
  weight_only,
  bf16,
  int8,
  f32,
  int4,
  mxfp4
};

enum class Pipeline : int32_t {
  interwave_v1,
  intrawave_v1,
  interwave_v2,
  intrawave_v2,
  intrawave_v3
};

struct Tile {
  int m, n, k;
  int waves_m, waves_n;  // How the block's waves share the tile.
  int mfma;              // The side of one matrix instruction's result.
  Pipeline pipeline;
  bool any_k;  // Otherwise K must be a multiple of the tile's, which saves masking each load.

  constexpr int threads() const { return 64 * waves_m * waves_n; }
  constexpr bool is_interwave() const {
    return pipeline == Pipeline::interwave_v1 || pipeline == Pipeline::interwave_v2;
  }
  constexpr int version() const {
    return pipeline == Pipeline::intrawave_v3 ? 3 : pipeline >= Pipeline::interwave_v2 ? 2 : 1;
  }
};

// CK compiles a pipeline apart for few steps of K, and some also for an odd count. This is the
// count that stands for all those that share a kernel with `steps`, or 0 if no kernel is built.
constexpr int kernel_steps(Family family, const Tile& tile, int64_t steps) {
  const int version = tile.version();
  if (family == Family::blockwise && version == 1) return steps < 3 ? steps : 3;
  if (family == Family::mxfp4) return steps >= 3 ? 4 - steps % 2 : 0;
  // The largest tiles take minutes to compile, and few weights have an odd count.
  const bool is_only_even =
      family == Family::preshuffled ? tile.m * tile.n > 128 * 128 : version == 2;
  if (is_only_even) return steps >= 4 && steps % 2 == 0 ? 4 : 0;
  if (family == Family::preshuffled) {
    const int least = version == 2 ? 4 : 3;
    return steps >= least ? least + (steps - least) % 2 : steps == 2 && version == 1 ? 2 : 0;
  }
  const int least = version == 1 ? 2 : 3;
  return steps >= least ? least : 0;
}
inline constexpr int kMostKernelSteps = 5;

// The steps that a tile takes over `k`. A row that masks its loads adds steps of zeros until a
// kernel fits, unless block scales would multiply them.
template <class Integer>
constexpr Integer steps_over(Family family, const Tile& tile, Integer k) {
  const Integer steps = (k + tile.k - 1) / tile.k;
  if (!tile.any_k || family == Family::blockwise) return steps;
  const Integer least = kernel_steps(family, tile, 4), padded = steps < least ? least : steps;
  return tile.version() == 2 ? padded + padded % 2 : padded;
}

using Launcher = void (*)(const Work&, void* stream);

struct Instance {
  const char* name;
  Family family;
  Tile tile;
  Launcher launch;
};

// In the order of the table's rows. The build generates it.
std::span<const Instance> instances();

}  // namespace genai_ops::ck_ops
