// The mixed-input GEMM with AMX. Only the strip kernels differ from the BF16 and VNNI paths.
//
// Tiles 0 to 3 hold the sums of 16 rows of x with a strip's four panels, 4 and 5 hold x, and 6 and
// 7 panels of w.
#include "cpu_ops/isa/amx/tiles.h"
#include "cpu_ops/isa/avx512bf16/mixed_engine.h"
#include "cpu_ops/isa/avx512vnni/mixed_engine.h"
#include "cpu_ops/isa/common/mixed_strips.h"

namespace genai_ops::cpu {
namespace {

// Sized for a 48 KiB L1 and a 2 MiB L2.
constexpr MixedBlocking kBlocking{.direct_rows = 4,
                                  .direct_limit = 4,
                                  .strip_panels = 4,
                                  .strip_words = 128,
                                  .tile_rows = 32,
                                  .block_rows = 512,
                                  .block_columns = 384,
                                  .row_unit = kSide};
constexpr int64_t kColumns = kBlocking.strip_panels * kPanelRows;
constexpr int64_t kXStride = kBlocking.strip_words * sizeof(Word),
                  kWStride = kColumns * sizeof(Word);

struct AmxByteEngine : MixedVnniEngine {
  static constexpr bool kStagesSignedCodes = true;
};

// The sums of kBands of 16 rows with two panels.
template <int kBands>
GENAI_INLINE void multiply_floats(const StripArgs& args, int64_t row, int64_t column, int64_t words,
                                  auto& fetcher) {
  const BandSums<kBands> sums{args.sums + row * args.sums_stride + column, args.sums_stride};
  sums.begin(args.accumulate);
  const Word *const x = args.x + row * kBlocking.strip_words, *const w = args.w.words + column;
  for (int64_t word = 0; word < words; word += kSide) {
    _tile_loadd(4, x + word, kXStride);
    _tile_loadd(6, w + word * kColumns, kWStride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, w + word * kColumns + kSide, kWStride);
    _tile_dpbf16ps(1, 4, 7);
    if constexpr (kBands == 2) {
      _tile_loadd(5, x + kSide * kBlocking.strip_words + word, kXStride);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    fetcher.fetch_some();
  }
  sums.store();
}

void multiply_float_strip(const StripArgs& args) {
  const int64_t used = args.w.steps * args.w.step_runs * kRun / 2, words = round_up(used, kSide);
  std::memset(args.w.words + used * kColumns, 0, (words - used) * kWStride);
  auto fetcher = fetcher_for<kBlocking>(args, ceil_div(args.rows, 2 * kSide) * 2 * words / kSide);
  memory_barrier();
  for (int64_t row = 0; row < args.rows; row += 2 * kSide) {
    for (int64_t column = 0; column < kColumns; column += 2 * kSide) {
      row + kSide < args.rows ? multiply_floats<2>(args, row, column, words, fetcher)
                              : multiply_floats<1>(args, row, column, words, fetcher);
    }
  }
  memory_barrier();
}

constexpr int64_t words_at_once(int64_t step_runs) { return step_runs < 4 ? 4 * step_runs : kSide; }

// A multiplication must not reach past a step.
void begin_integer_strips(int64_t step_runs) {
  TileConfig config;
  config.row_bytes[4] = config.row_bytes[5] = words_at_once(step_runs) * sizeof(Word);
  config.rows[6] = config.rows[7] = words_at_once(step_runs);
  asm volatile("" : : "r"(&config) : "memory");
  _tile_loadconfig(&config);
}

// Each step's sums are scaled into the totals while the tiles multiply the next.
void multiply_integer_strip(const StripArgs& args) {
  using F32 = Avx512::F32;
  const int64_t steps = args.w.steps, step_words = args.w.step_runs * kRun / 4;
  auto fetcher = fetcher_for<kBlocking>(args, ceil_div(args.rows, kSide) * steps);
  Avx512::I32 of_step[kSide][kBlocking.strip_panels];
  for (int64_t row = 0; row < args.rows; row += kSide) {
    const Word* const x = args.x + row * kBlocking.strip_words;
    for (int64_t step = 0; step <= steps; ++step) {
      memory_barrier();
      if (step < steps) Tiles<AmxByteEngine, 2>::zero_sums();
      for (int64_t word = step * step_words; step < steps && word < (step + 1) * step_words;
           word += kSide) {
        const Word* const w = args.w.words + word * kColumns;
        _tile_loadd(4, x + word, kXStride);
        _tile_loadd(6, w, kWStride);
        _tile_dpbssd(0, 4, 6);
        _tile_loadd(7, w + kSide, kWStride);
        _tile_dpbssd(1, 4, 7);
        _tile_loadd(6, w + 2 * kSide, kWStride);
        _tile_dpbssd(2, 4, 6);
        _tile_loadd(7, w + 3 * kSide, kWStride);
        _tile_dpbssd(3, 4, 7);
      }
      for (int64_t i = 0; step && i < min(kSide, args.rows - row); ++i) {
        const float x_scale = args.x_steps[(row + i) * args.x_steps_stride + step - 1].scale;
        GENAI_UNROLL
        for (int v = 0; v < kBlocking.strip_panels; ++v) {
          float* const total = args.sums + (row + i) * args.sums_stride + v * kSide;
          store(total, Avx512::fma(to_floats<Avx512>(of_step[i][v]) * x_scale,
                                   load<F32>(args.w.scales + (step - 1) * kColumns + v * kSide),
                                   args.accumulate || step > 1 ? load<F32>(total) : F32{}));
        }
      }
      if (step == steps) break;
      fetcher.fetch_some();
      memory_barrier();
      _tile_stored(0, &of_step[0][0], kWStride);
      _tile_stored(1, &of_step[0][1], kWStride);
      _tile_stored(2, &of_step[0][2], kWStride);
      _tile_stored(3, &of_step[0][3], kWStride);
      asm volatile("" : "+m"(of_step));
    }
  }
}

template <class Engine, auto kMultiply>
constexpr MixedKernels amx_kernels(void (*begin)(int64_t)) {
  MixedKernels kernels = mixed_kernels<Engine, kBlocking, kMultiply>();
  kernels.begin_strips = begin, kernels.end_strips = end_tiles;
  return kernels;
}

}  // namespace

extern constinit const MixedKernels kAmxMixedFloats =
    amx_kernels<MixedBf16Engine, multiply_float_strip>([](int64_t) { begin_tiles(); });
extern constinit const MixedKernels kAmxMixedIntegers =
    amx_kernels<AmxByteEngine, multiply_integer_strip>(begin_integer_strips);

}  // namespace genai_ops::cpu
