// AMX: Sapphire Rapids and later. Only the tile kernel differs from the BF16 and VNNI paths.
#include "cpu_ops/kernels.h"
#include "cpu_ops/isa/avx512bf16/engine.h"
#include "cpu_ops/isa/avx512vnni/engine.h"
#include "cpu_ops/isa/common/gemm_table.h"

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

// The instructions take their tiles' numbers as literal text.
#define GENAI_MULTIPLY(sums, w, x)  \
  if constexpr (Engine::kInteger) { \
    _tile_dpbusd(sums, w, x);       \
  } else {                          \
    _tile_dpbf16ps(sums, w, x);     \
  }

// Tiles 0 to 3 hold sums, 4 and 5 the halves of the strip of w, and 6 and 7 the panels of x.
// GCC does not know that a tile load or store touches memory, hence the barriers.
template <class Engine, Blocking kSizes, int kPanels>
void multiply(TileArgs& args, float* first, int64_t sums_stride, bool accumulate) {
  constexpr int64_t kStripBytes = kSizes.strip_stride() * sizeof(Word);
  float* const second = first + (kPanels - 1) * sums_stride;
  asm volatile("" : : : "memory");
  if (accumulate) {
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
  const Word *const x = args.x, *const w = args.w;
  for (int64_t k = 0, words = args.words, x_stride = args.x_stride; k < words; k += kSide) {
    _tile_loadd(4, w + k, kStripBytes);
    // x passes through once for each strip; the streaming hint keeps it from evicting w from L1.
    _tile_stream_loadd(6, x + k * kSide, kRowBytes);
    GENAI_MULTIPLY(0, 4, 6)
    _tile_loadd(5, w + kSide * kSizes.strip_stride() + k, kStripBytes);
    GENAI_MULTIPLY(1, 5, 6)
    if constexpr (kPanels == 2) {
      _tile_stream_loadd(7, x + x_stride + k * kSide, kRowBytes);
      GENAI_MULTIPLY(2, 4, 7)
      GENAI_MULTIPLY(3, 5, 7)
    }
    fetch_some<kSizes>(args.next_w);
  }
  _tile_stored(0, first, kRowBytes);
  _tile_stored(1, first + kSide * kSide, kRowBytes);
  if constexpr (kPanels == 2) {
    _tile_stored(2, second, kRowBytes);
    _tile_stored(3, second + kSide * kSide, kRowBytes);
  }
  asm volatile("" : : : "memory");
}

template <class Engine, Blocking kSizes, int kPanels>
void amx_tile(TileArgs& args) {
  if (Engine::kInteger || !args.scales.x) {
    return multiply<Engine, kSizes, kPanels>(args, args.sums, args.sums_stride, args.accumulate);
  }
  Avx512::F32 sums[kPanels][2 * kSide];
  multiply<Engine, kSizes, kPanels>(args, reinterpret_cast<float*>(sums), 2 * kSide * kSide, false);
  add_scaled<Avx512>(args, sums);
}

template <class Engine>
constexpr GemmKernels amx_kernels() {
  constexpr Blocking kSizes = with_elements_per_word(kBlocking, Engine::kElementsPerWord);
  GemmKernels kernels = gemm_kernels_without_tiles<Engine, kSizes>();
  kernels.tile[0] = amx_tile<Engine, kSizes, 1>;
  kernels.tile[1] = amx_tile<Engine, kSizes, 2>;
  kernels.begin_tiles = begin_tiles;
  kernels.end_tiles = end_tiles;
  return kernels;
}

}  // namespace

constinit const GemmKernels kAmxFloats = amx_kernels<Bf16Engine>();
constinit const GemmKernels kAmxIntegers = amx_kernels<Int8Engine>();

}  // namespace genai_ops::cpu
