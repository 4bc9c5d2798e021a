// From a block's number to its share of the Work.
#pragma once

#include "ck_ops/work.h"
#include "gpu_ops/platform.h"

namespace genai_ops::ck_ops {

// CK finds its tile from blockIdx.x. Each block gives it a problem of one tile, so that stays 0.
inline constexpr uint32_t kGridSide = 65535;

inline void launch_blocks(void (*kernel)(Work), const Work& work, uint32_t blocks, int threads,
                          void* stream) {
  const dim3 grid(1, std::min(blocks, kGridSide), ceil_div(blocks, kGridSide));
  kernel<<<grid, threads, 0, static_cast<gpu::Stream>(stream)>>>(work);
  gpu::check(hipGetLastError());
}

constexpr int bytes_of_float(Dtype dtype) {
  return dtype == Dtype::bf16 || dtype == Dtype::f16 ? 2 : 4;
}

// For a value that every lane has. The compiler would otherwise check that at each load.
GENAI_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

struct Task {
  GemmGroup tile;
  Epilogue epilogue;
  uint32_t index, slice;  // Among the Work's tiles and slices.
  int32_t first_k, whole_k;
  int64_t row, column;  // The first ones, where there is no table.
};

// Sets all of `task`, with the whole of K, and returns whether the tile has results.
GENAI_DEVICE bool find_tile(const Work& work, uint32_t blocks, Task& task) {
  uint32_t block = blockIdx.z * kGridSide + blockIdx.y;
  if (block >= blocks) return false;
  // Blocks go to the dies in turn, and each die has its own L2. It gets a run of neighbouring
  // tiles, which share what they read. A table's empty bands could then leave a whole die idle.
  constexpr uint32_t kDies = 8;
  const uint32_t die = block % kDies;
  if (!work.table) block = die * (blocks / kDies) + std::min(die, blocks % kDies) + block / kDies;
  task.slice = work.tiles.quotient(block), task.index = block - task.slice * work.tiles.value;
  uint32_t band = work.across.quotient(task.index), along;
  GemmGroup& tile = task.tile;
  if (work.table) {
    along = task.index - band * work.across.value;
    // Constant memory is read into scalar registers, where a buffer's address must be.
    using Constant = const __attribute__((address_space(4))) GemmGroup*;
    __builtin_memcpy(&tile, (Constant)work.table + band, sizeof(tile));
  } else {
    const uint32_t panel = band / kPanelBands, top = panel * kPanelBands;
    const uint32_t place = task.index - top * work.across.value;
    const bool is_full = panel < work.full_panels;
    along = is_full ? place / kPanelBands : work.last_panel.quotient(place);
    band = top + place - along * (is_full ? kPanelBands : work.last_panel.value);
    tile = band_of(work.whole, int64_t{band} * work.rows, work.rows, work.x_scale_shift);
  }
  const int64_t column = int64_t{along} * work.columns;
  const int64_t in_a_shuffle = work.preshuffled ? column & (kShuffleSide - 1) : 0;
  tile.n = std::min<int64_t>(tile.n - column, work.columns);
  tile.w.data = tile.w.row(column - in_a_shuffle) + in_a_shuffle * kPreshuffled.depth;
  tile.y.data += column * bytes_of_float(work.epilogue.y_dtype);
  tile.w_scale.data += (column >> work.w_scale_shift) * tile.w_scale.row_bytes;
  if (tile.bias) tile.bias += column * bytes_of_float(work.epilogue.bias_dtype);
  task.epilogue = work.epilogue, task.first_k = 0, task.whole_k = tile.k;
  task.row = int64_t{band} * work.rows, task.column = column;
  return int(tile.m) > 0 && tile.n > 0;
}

GENAI_DEVICE Matrix partial_sums_of(const Work& work, uint32_t index, uint32_t slice) {
  const int64_t start = int64_t{slice * work.tiles.value + index} * (work.rows * work.columns);
  return {reinterpret_cast<uint8_t*>(work.partial_sums + start), work.columns * kScaleBytes};
}

// The same, with the block's slice of K. Its sums go to the workspace if there are other slices.
template <Dtype kXType, Dtype kWType, bool kBlockScaled>
GENAI_DEVICE bool find_task(const Work& work, Task& task) {
  if (!find_tile(work, work.blocks(), task)) return false;
  GemmGroup& tile = task.tile;
  task.first_k = task.slice * work.slice_k;
  if (task.first_k >= task.whole_k) return false;
  tile.k = std::min(task.whole_k - task.first_k, work.slice_k);
  tile.x.data += bytes_of(kXType, uint32_t(task.first_k));
  tile.w.data += bytes_of(kWType, uint32_t(task.first_k)) * (work.preshuffled ? kShuffleSide : 1);
  if (kBlockScaled) {
    const uint32_t block = uint32_t(task.first_k) / kGroupwiseSide;
    tile.x_scale.data = tile.x_scale.at(0, block), tile.w_scale.data = tile.w_scale.at(0, block);
  }
  if (work.slices > 1) {
    tile.y = partial_sums_of(work, task.index, task.slice), tile.bias = nullptr;
    if (!kBlockScaled) tile.x_scale.data = tile.w_scale.data = nullptr;
    task.epilogue = {1, kXType == Dtype::i8 ? Dtype::i32 : Dtype::f32, Dtype::f32};
  }
  return true;
}

}  // namespace genai_ops::ck_ops
