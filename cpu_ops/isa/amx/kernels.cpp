// AMX: Sapphire Rapids and later. Only the tile kernel differs from the AVX-512 BF16 path.
#include "cpu_ops/isa/avx512bf16/engine.h"
#include "cpu_ops/isa/common/table.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 48 KiB L1 and a 2 MiB L2.
constexpr Blocking kBlocking{.lanes = 16,
                             .elements_per_word = 2,
                             .dot_rows = 4,
                             .dot_limit = 4,
                             .strip_rows = 32,
                             .strip_words = 256,
                             .block_rows = 512,
                             .block_columns = 256};

constexpr int64_t kSide = 16;  // Every tile is 16 x 16 words.
constexpr int64_t kRowBytes = kSide * sizeof(Word);
static_assert(kSide == kTileUnroll && kBlocking.strip_rows == 2 * kSide);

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

// Tiles 0 to 3 hold sums, 4 and 5 the halves of the strip of w, and 6 and 7 the panels of x.
// GCC does not know that a tile load reads memory, so this must stay a call of its own.
template <int kPanels>
[[gnu::noinline]] void amx_tile(const TileArgs& args) {
  constexpr int64_t kStripBytes = kBlocking.strip_stride() * sizeof(Word);
  float* const first = args.sums;
  float* const second = first + (kPanels - 1) * args.sums_stride;
  if (args.accumulate) {
    _tile_loadd(0, first, kRowBytes);
    _tile_loadd(1, first + kSide * kSide, kRowBytes);
    if constexpr (kPanels == 2) {
      _tile_loadd(2, second, kRowBytes);
      _tile_loadd(3, second + kSide * kSide, kRowBytes);
    }
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  TilePrefetcher<kBlocking> prefetcher(args);
  for (int64_t k = 0; k < args.words; k += kSide) {
    _tile_loadd(4, args.w + k, kStripBytes);
    // x passes through once for each strip; the streaming hint keeps it from evicting w from L1.
    _tile_stream_loadd(6, args.x + k * kSide, kRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, args.w + kSide * kBlocking.strip_stride() + k, kStripBytes);
    _tile_dpbf16ps(1, 5, 6);
    if constexpr (kPanels == 2) {
      _tile_stream_loadd(7, args.x + (args.words + k) * kSide, kRowBytes);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
    prefetcher.turn();
  }
  _tile_stored(0, first, kRowBytes);
  _tile_stored(1, first + kSide * kSide, kRowBytes);
  if constexpr (kPanels == 2) {
    _tile_stored(2, second, kRowBytes);
    _tile_stored(3, second + kSide * kSide, kRowBytes);
  }
}

}  // namespace

constinit const Kernels kAmxKernels = [] {
  Kernels kernels = kernels_without_tiles<Bf16Engine, kBlocking>();
  kernels.tile[0] = amx_tile<1>;
  kernels.tile[1] = amx_tile<2>;
  kernels.begin_tiles = begin_tiles;
  kernels.end_tiles = end_tiles;
  return kernels;
}();

}  // namespace genai_ops::cpu
