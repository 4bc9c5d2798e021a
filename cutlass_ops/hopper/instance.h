// An instance is one of CUTLASS's main loops with one tile. The build makes one from each row of
// tiles/sm_90a.toml.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "cutlass_ops/hopper/work.h"

namespace genai_ops::cutlass_ops {

// The tables of tiles/sm_90a.toml. docs/nvidia.md says which problems each takes.
enum class Family : int32_t { rowwise, blockwise, weight_only, bf16, int8, int4, fp4 };

// These take a mixed-input GEMM, in tiles of this N and K.
constexpr bool is_4_bit(Family family) { return family >= Family::int4; }
inline constexpr int kMixedRows = 128, kMixedDepth = 64;

constexpr Dtype w_dtype_of(Family family) {
  if (is_4_bit(family)) return family == Family::int4 ? Dtype::i4 : Dtype::e2m1;
  return family == Family::int8 ? Dtype::i8 : family == Family::bf16 ? Dtype::bf16 : Dtype::e4m3fn;
}
constexpr Dtype x_dtype_of(Family family) {
  return family == Family::weight_only || is_4_bit(family) ? Dtype::bf16 : w_dtype_of(family);
}

// A block has a warpgroup that loads, and two that multiply: either a tile each, in turns, or half
// of every tile.
enum class Schedule : int32_t { pingpong, cooperative };
inline constexpr int kWarpgroup = 128, kHopperThreads = 3 * kWarpgroup;
inline constexpr int kHopperSharedBytes = 227 << 10;

// What TMA moves at once. Its rows are swizzled over their whole width.
struct Box {
  int rows, bytes;
};

// M counts rows of X and N rows of W, whichever of them is CUTLASS's A.
struct Tile {
  int m, n, k;
  int cluster_m, cluster_n;
  Schedule schedule;
  bool swap;        // W is A. WGMMA takes 64 rows of A at a time, but as few as 8 of B.
  bool fast_accum;  // FP8 sums stay in the tensor cores, which keep fewer bits than fp32.

  constexpr int cluster() const { return cluster_m * cluster_n; }
  constexpr int warps() const { return schedule == Schedule::pingpong ? 4 : 8; }

  // Blocks that need the same rows load a share of them each, for all.
  constexpr Box x_box(Family family) const { return box_of(m / cluster_n, x_dtype_of(family)); }
  constexpr Box w_box(Family family) const { return box_of(n / cluster_m, w_dtype_of(family)); }
  constexpr Box box_of(int rows, Dtype dtype) const {
    return {rows, int(std::min<int64_t>(bytes_of(dtype, k), 128))};
  }

  // A warp stores 16-bit results for 16 rows of A and this many of B at once.
  constexpr int stored_b_rows() const { return std::gcd(swap ? m : n, 64); }
  constexpr Box y_box() const {
    return swap ? Box{stored_b_rows(), 2 * 16} : Box{16, 2 * stored_b_rows()};
  }
};

struct Instance {
  const char* name;
  Family family;
  Tile tile;
  void (*kernel)(Work);
  bool for_groups;  // A single GEMM takes it only by choice.
};

// In the order of the table's rows. The build generates it.
std::span<const Instance> instances();

}  // namespace genai_ops::cutlass_ops
