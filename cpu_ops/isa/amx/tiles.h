// How the AMX kernels use the tiles: 0 to 3 hold sums, 4 and 5 the halves of a strip of w, and
// 6 and 7 the panels of x.
#pragma once

#include "cpu_ops/isa/avx512/primitives.h"
#include "cpu_ops/isa/common/tile_kernel.h"

namespace genai_ops::cpu {
namespace {

constexpr int64_t kSide = 16;  // Every tile is 16 x 16 words.
constexpr int64_t kRowBytes = kSide * sizeof(Word);
constexpr int64_t kTileWords = kSide * kSide;
constexpr int kStripRows = 2 * kSide;

struct alignas(64) TileConfig {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// Other libraries configure the tiles on the same threads, so no configuration outlives a call.
void begin_tiles() {
  static constexpr TileConfig kConfig;
  _tile_loadconfig(&kConfig);
}

void end_tiles() { _tile_release(); }

// The instructions take their tiles' numbers as literal text.
#define GENAI_MULTIPLY(sums, w, x)  \
  if constexpr (Engine::kInteger) { \
    _tile_dpbusd(sums, w, x);       \
  } else {                          \
    _tile_dpbf16ps(sums, w, x);     \
  }

// GCC does not know that a tile load or store touches memory.
GENAI_INLINE void memory_barrier() { asm volatile("" : : : "memory"); }

template <class Engine, int kPanels>
struct Tiles {
  GENAI_INLINE static void zero_sums() {
    _tile_zero(0);
    _tile_zero(1);
    if constexpr (kPanels == 2) {
      _tile_zero(2);
      _tile_zero(3);
    }
  }

  // Sums are [panel][row of w][lane], with panels `stride` apart.
  GENAI_INLINE static void load_sums(const float* sums, int64_t stride) {
    _tile_loadd(0, sums, kRowBytes);
    _tile_loadd(1, sums + kTileWords, kRowBytes);
    if constexpr (kPanels == 2) {
      _tile_loadd(2, sums + stride, kRowBytes);
      _tile_loadd(3, sums + stride + kTileWords, kRowBytes);
    }
  }

  GENAI_INLINE static void store_sums(float* sums, int64_t stride) {
    _tile_stored(0, sums, kRowBytes);
    _tile_stored(1, sums + kTileWords, kRowBytes);
    if constexpr (kPanels == 2) {
      _tile_stored(2, sums + stride, kRowBytes);
      _tile_stored(3, sums + stride + kTileWords, kRowBytes);
    }
    memory_barrier();
  }

  // Adds the products of kSide words. The rows of w are `w_stride` apart.
  GENAI_INLINE static void multiply(const Word* x, int64_t x_stride, const Word* w,
                                    int64_t w_stride) {
    _tile_loadd(4, w, w_stride * sizeof(Word));
    // x passes through once for each strip; the streaming hint keeps it from evicting w from L1.
    _tile_stream_loadd(6, x, kRowBytes);
    GENAI_MULTIPLY(0, 4, 6)
    _tile_loadd(5, w + kSide * w_stride, w_stride * sizeof(Word));
    GENAI_MULTIPLY(1, 5, 6)
    if constexpr (kPanels == 2) {
      _tile_stream_loadd(7, x + x_stride, kRowBytes);
      GENAI_MULTIPLY(2, 4, 7)
      GENAI_MULTIPLY(3, 5, 7)
    }
  }
};

// Sums that are [row of x][column], for kBands of 16 rows and 32 columns. Rows are `stride` apart.
template <int kBands>
struct BandSums {
  GENAI_INLINE void begin(bool accumulate) const {
    if (!accumulate) return Tiles<void, kBands>::zero_sums();
    _tile_loadd(0, sums, stride * sizeof(float));
    _tile_loadd(1, sums + kSide, stride * sizeof(float));
    if constexpr (kBands == 2) {
      _tile_loadd(2, sums + kSide * stride, stride * sizeof(float));
      _tile_loadd(3, sums + kSide * stride + kSide, stride * sizeof(float));
    }
  }

  GENAI_INLINE void store() const {
    _tile_stored(0, sums, stride * sizeof(float));
    _tile_stored(1, sums + kSide, stride * sizeof(float));
    if constexpr (kBands == 2) {
      _tile_stored(2, sums + kSide * stride, stride * sizeof(float));
      _tile_stored(3, sums + kSide * stride + kSide, stride * sizeof(float));
    }
  }

  float* sums;
  int64_t stride;
};

// Scales the sums of each block of K into the totals, while the tiles multiply the next block.
template <class Engine, int kPanels>
class BlockScaler {
 public:
  using Scratch = Avx512::F32[kPanels][kStripRows];

  // Of `totals`, this uses the sums, the scales, and all that concerns blocks.
  GENAI_INLINE BlockScaler(const TileArgs& totals, Scratch& scratch)
      : sums_(scratch), totals_(totals) {}

  // Call it after each multiplication.
  GENAI_INLINE void advance() {
    if (column_ < kStripRows) add_some();
    if ((totals_.block_words_left -= kSide) == 0) take_block();
  }

  GENAI_INLINE void finish() {
    if (totals_.block_words_left != totals_.block_words) take_block();
    while (column_ < kStripRows) add_some();
  }

 private:
  static constexpr int kAtOnce = 8;  // The usual block of 128 has four multiplications.

  GENAI_INLINE void add_some() {
    add_scaled<Avx512, kAtOnce>(totals_, sums_, column_);
    if ((column_ += kAtOnce) == kStripRows) totals_.accumulate = true, ++totals_.block;
  }

  GENAI_INLINE void take_block() {
    while (column_ < kStripRows) add_some();
    memory_barrier();
    Tiles<Engine, kPanels>::store_sums(reinterpret_cast<float*>(sums_), kStripRows * kSide);
    Tiles<Engine, kPanels>::zero_sums();
    column_ = 0, totals_.block_words_left = totals_.block_words;
  }

  Scratch& sums_;  // As a member, it would keep the others out of registers.
  TileArgs totals_;
  int64_t column_ = kStripRows;  // The first of `sums_` that is not yet in the totals.
};

}  // namespace
}  // namespace genai_ops::cpu
