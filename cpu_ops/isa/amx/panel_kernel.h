// The INT8 micro-kernel whose lanes run along N. gemm/kernels.h has its contract.
//
// Sixteen words of half a panel are a tile already, so w is never copied. Tiles 0 to 3 hold the
// sums, 4 and 5 two bands of 16 rows of x, and 6 and 7 the halves of the panel.
#pragma once

#include "cpu_ops/isa/amx/tiles.h"

namespace genai_ops::cpu {
namespace {

constexpr int64_t kPanelStride = kPanelColumns * sizeof(Word);
static_assert(kPanelColumns == 2 * kSide);

// `args.staged` holds the words of w past the last whole tile.
template <int kBands>
GENAI_INLINE void multiply_bands(const PanelArgs& args, int64_t row, auto& fetch) {
  const int64_t x_stride = args.x_words * sizeof(Word);
  const BandSums<kBands> sums{args.sums + row * args.sums_stride, args.sums_stride};
  sums.begin(args.accumulate);
  const Word* const x = args.x + row * args.x_words;
  for (int64_t word = 0; word < args.words; word += kSide) {
    const uint8_t* const w = word + kSide <= args.words
                                 ? args.w + word * kPanelStride
                                 : reinterpret_cast<const uint8_t*>(args.staged);
    _tile_stream_loadd(4, x + word, x_stride);
    _tile_loadd(6, w, kPanelStride);
    _tile_dpbssd(0, 4, 6);
    _tile_loadd(7, w + kRowBytes, kPanelStride);
    _tile_dpbssd(1, 4, 7);
    if constexpr (kBands == 2) {
      _tile_stream_loadd(5, x + kSide * args.x_words + word, x_stride);
      _tile_dpbssd(2, 5, 6);
      _tile_dpbssd(3, 5, 7);
    }
    fetch();
  }
  sums.store();
}

void multiply_panel_in_bands(const PanelArgs& args) {
  // A whole tile there would pass the end of w. The words of x past K are zeros.
  const int64_t rest = args.words % kSide;
  std::memcpy(args.staged, args.w + (args.words - rest) * kPanelStride, rest * kPanelStride);
  const int64_t turns = ceil_div(args.rows, 2 * kSide) * ceil_div(args.words, kSide);
  const int64_t lines = ceil_div(args.next_bytes, turns * kCacheLine);
  auto fetch = [lines, ahead = args.next_w]() mutable {
    for (int64_t i = 0; i < lines; ++i, ahead += kCacheLine) prefetch_l2(ahead);
  };
  memory_barrier();
  for (int64_t row = 0; row < args.rows; row += 2 * kSide) {
    row + kSide < args.rows ? multiply_bands<2>(args, row, fetch)
                            : multiply_bands<1>(args, row, fetch);
  }
  memory_barrier();
}

}  // namespace
}  // namespace genai_ops::cpu
