// The mixed-input micro-kernels for many rows of x, and the table of them all. mixed/kernels.h has
// their contracts.
#pragma once

#include "cpu_ops/isa/common/mixed_direct.h"

namespace genai_ops::cpu {
namespace {

template <class Isa>
GENAI_INLINE typename Isa::F32 table_entries(typename Isa::F32 products) {
  for (int i = 0; i < Isa::kLanes; ++i) products[i] = rounded_to_e4m3(-products[i]);
  return products;
}

template <class Engine, MixedBlocking kBlocking, Dtype kElement>
GENAI_INLINE void stage_floats(const Panels& w, const Staged& out, int panel) {
  using Isa = typename Engine::Isa;
  using F32 = typename Isa::F32;
  using Floats = MixedFloatEngine<Isa>;
  constexpr int kVectors = kPanelVectors<Isa>, kElements = kRun / chunks_of(kElement);
  constexpr int64_t kColumns = kBlocking.strip_panels * kPanelRows;
  PanelReader<Isa, 1> reader(w, panel);
  const uint8_t* chunk = reader.codes[0];
  Word* words = out.words + panel * kPanelRows;
  for (int64_t step = 0; step < reader.w.steps; ++step, reader.next_step()) {
    F32 scales[kVectors], zeros[kVectors] = {};
    reader.read_scales(scales);
    if (kElement == Dtype::i4 && reader.w.zero.data) reader.read_zeros(scales, zeros);
    for (int64_t i = 0; i < reader.w.step_runs * chunks_of(kElement); ++i, chunk += kChunkBytes) {
      if constexpr (is_fp8(kElement) && Engine::kElementsPerWord == 2) {
        Engine::template decode<kElement>(
            chunk, [&](int, int, F32 pairs) __attribute__((always_inline)) {
              store(words, Engine::times_a_power_of_two(pairs, scales[0]));
              words += kColumns;
            });
        continue;
      }
      F32 values[kVectors][kElements];
      Floats::template decode<kElement>(
          chunk, [&](int v, int j, F32 codes) __attribute__((always_inline)) {
            values[v][j] = Isa::fma(codes * Floats::template kUnit<kElement>, scales[v], zeros[v]);
          });
      if (kElement == Dtype::i4 && reader.w.has_fp8_table) [[unlikely]] {
        GENAI_UNROLL
        for (int j = 0; j < kVectors * kElements; ++j) {
          values[j % kVectors][j / kVectors] =
              table_entries<Isa>(values[j % kVectors][j / kVectors]);
        }
      }
      GENAI_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Engine::template narrow<kElement>(values[v],
                                          [&](int j, F32 word) __attribute__((always_inline)) {
                                            store(words + j * kColumns + v * Isa::kLanes, word);
                                          });
      }
      words += kElements / Engine::kElementsPerWord * kColumns;
    }
  }
}

template <class Engine, MixedBlocking kBlocking, Dtype kElement>
GENAI_INLINE void stage_integers(const Panels& w, const Staged& staged, int panel) {
  using Isa = typename Engine::Isa;
  using U32 = typename Isa::U32;
  using Bytes = Vector<uint8_t, sizeof(U32)>;
  constexpr int kVectors = kPanelVectors<Isa>;
  constexpr int64_t kColumns = kBlocking.strip_panels * kPanelRows;
  const Staged out = staged;  // A copy, which the stores cannot alias.
  PanelReader<Isa, 1> reader(w, panel);
  const uint8_t* chunk = reader.codes[0];
  Word* words = out.words + panel * kPanelRows;
  for (int64_t step = 0; step < reader.w.steps; ++step, reader.next_step()) {
    typename Isa::F32 scales[kVectors];
    reader.read_scales(scales);
    U32 offsets[kVectors];
    GENAI_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t place = step * kColumns + panel * kPanelRows + v * Isa::kLanes;
      const U32 zero_points = out.zero_points ? reader.zero_points(v) : U32{};
      store(out.scales + place, scales[v]);
      if (out.zero_points) store(out.zero_points + place, zero_points);
      offsets[v] = ((zero_points + Engine::template kOffset<kElement>)&0xFF) * 0x01010101;
    }
    for (int64_t i = 0; i < reader.w.step_runs * chunks_of(kElement); ++i, chunk += kChunkBytes) {
      Engine::template decode<kElement>(
          chunk, [&](int v, int j, U32 codes) __attribute__((always_inline)) {
            if constexpr (Engine::kStagesSignedCodes) codes = U32(Bytes(codes) - Bytes(offsets[v]));
            store(words + j * kColumns + v * Isa::kLanes, codes);
          });
      words += 2 * kColumns;
    }
  }
}

template <class Engine, MixedBlocking kBlocking, Dtype kElement>
void stage(const Panels& w, const Staged& out) {
  for (int panel = 0; panel < kBlocking.strip_panels; ++panel) {
    if constexpr (Engine::kInteger) {
      stage_integers<Engine, kBlocking, kElement>(w, out, panel);
    } else {
      stage_floats<Engine, kBlocking, kElement>(w, out, panel);
    }
  }
}

// Fetches the next strip's codes and scales a little at a time. In one burst the fetches would
// stall the multiplications.
template <int kPanels>
class StripFetcher {
 public:
  // `calls` is how often `fetch_some` will be called.
  GENAI_INLINE StripFetcher(const Panels& w, int64_t code_bytes, int64_t calls)
      : next_(w.codes),
        end_(w.codes + code_bytes),
        panel_bytes_(w.panel_bytes),
        at_once_(ceil_div(code_bytes, calls)) {
    if (!w.count) return;
    const int64_t values = ceil_div(w.steps, w.block_steps) * kPanelRows;
    for (const PanelScales& each : {w.scale, w.zero}) {
      for (int64_t panel = 0; each.data && panel < w.count; ++panel) {
        for (int64_t byte = 0; byte < values * size_of(each.dtype); byte += kCacheLine) {
          prefetch_l2(each.data + panel * each.panel_bytes + byte);
        }
      }
    }
  }

  GENAI_INLINE void fetch_some() {
    if (next_ >= end_) return;
    const uint8_t* const stop = min(next_ + at_once_, end_);
    do {
      GENAI_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) prefetch_l2(next_ + panel * panel_bytes_);
    } while ((next_ += kCacheLine) < stop);
  }

 private:
  const uint8_t *next_, *const end_;
  const int64_t panel_bytes_, at_once_;
};

// The sums of kRows of x with a strip, in registers.
template <class Engine, MixedBlocking kBlocking, int kRows>
struct StripTile {
  using Isa = typename Engine::Isa;
  using F32 = typename Isa::F32;
  using Words = typename Engine::Words;
  static constexpr int kVectors = kBlocking.strip_panels * kPanelVectors<Isa>;
  static constexpr int64_t kColumns = kVectors * Isa::kLanes;

  GENAI_INLINE StripTile(const StripArgs& args, int64_t row)
      : x(args.x + row * kBlocking.strip_words),
        w(args.w.words),
        totals(args.sums + row * args.sums_stride),
        sums_stride(args.sums_stride) {}

  GENAI_INLINE static void for_each(auto body) {
    GENAI_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) body(i / kVectors, i % kVectors);
  }

  GENAI_INLINE float* total(int i, int v) const {
    return totals + i * sums_stride + v * Isa::kLanes;
  }

  template <int kWords>
  GENAI_INLINE void multiply() {
    GENAI_UNROLL
    for (int j = 0; j < kWords; ++j, ++x, w += kColumns) {
      Words columns[kVectors];
      GENAI_UNROLL
      for (int v = 0; v < kVectors; ++v)
        columns[v] = in_a_register(load<Words>(w + v * Isa::kLanes));
      for_each([&](int i, int v) __attribute__((always_inline)) {
        const Words of_row = broadcast<Engine>(x + i * kBlocking.strip_words);
        sums[i][v] = Engine::multiply_add(of_row, columns[v], sums[i][v]);
      });
    }
  }

  const Word *x, *w;
  float* const totals;
  const int64_t sums_stride;
  Words sums[kRows][kVectors] = {};
};

inline constexpr int64_t kWordsBetweenFetches = 32;

template <class Engine, MixedBlocking kBlocking, int kRows>
GENAI_INLINE void float_tile(const StripArgs& args, int64_t row, auto& fetcher) {
  StripTile<Engine, kBlocking, kRows> tile(args, row);
  if (args.accumulate) {
    tile.for_each([&](int i, int v) __attribute__((always_inline)) {
      tile.sums[i][v] = load<typename Engine::Words>(tile.total(i, v));
    });
  }
  const Word* const end =
      tile.x + args.w.steps * args.w.step_runs * kRun / Engine::kElementsPerWord;
  do {
    fetcher.fetch_some();
    const Word* const next = min(tile.x + kWordsBetweenFetches, end);
#pragma GCC unroll 1
    do tile.template multiply<4>();
    while (tile.x < next);
  } while (tile.x < end);
  tile.for_each([&](int i, int v)
                    __attribute__((always_inline)) { store(tile.total(i, v), tile.sums[i][v]); });
}

// kRuns is those of a step without zero points, or 0 for any step.
template <class Engine, MixedBlocking kBlocking, int kRows, int kRuns>
GENAI_INLINE void integer_tile(const StripArgs& args, int64_t row, auto& fetcher) {
  using Tile = StripTile<Engine, kBlocking, kRows>;
  using Isa = typename Engine::Isa;
  using F32 = typename Isa::F32;
  using Words = typename Engine::Words;
  constexpr int kRunWords = kRun / Engine::kElementsPerWord;
  Tile tile(args, row);
  if (!args.accumulate) {
    tile.for_each([&](int i, int v)
                      __attribute__((always_inline)) { store(tile.total(i, v), F32{}); });
  }
  const int64_t x_stride = args.x_steps_stride, runs = args.w.step_runs;
  const StepOfX* of_x = args.x_steps + row * x_stride;
  const Word* const zero_points = kRuns ? nullptr : args.w.zero_points;
  const float* const w_scales = args.w.scales;
  for (int64_t at = 0, end = args.w.steps * Tile::kColumns; at < end;
       at += Tile::kColumns, ++of_x) {
    fetcher.fetch_some();
    tile.for_each([&](int i, int v) __attribute__((always_inline)) {
      tile.sums[i][v] = splat<Words>(uint32_t(of_x[i * x_stride].start));
    });
    if constexpr (kRuns) tile.template multiply<kRuns * kRunWords>();
#pragma GCC unroll 1
    for (int64_t run = 0; !kRuns && run < runs; ++run) tile.template multiply<kRunWords>();
    F32 scales[Tile::kVectors];
    GENAI_UNROLL
    for (int v = 0; v < Tile::kVectors; ++v) scales[v] = load<F32>(w_scales + at + v * Isa::kLanes);
    GENAI_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const StepOfX step = of_x[i * x_stride];
      GENAI_UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        Words sum = Engine::finish(tile.sums[i][v]);
        if (zero_points) {
          sum += Isa::multiply_shorts(load<Words>(zero_points + at + v * Isa::kLanes),
                                      splat<Words>(uint32_t(step.minus_sum)));
        }
        float* const total = tile.total(i, v);
        store(total, Isa::fma(to_floats<Isa>(sum) * step.scale, scales[v], load<F32>(total)));
      }
    }
  }
}

template <class Engine, MixedBlocking kBlocking, int kRows>
GENAI_INLINE void strip_tile(const StripArgs& args, int64_t row, auto& fetcher) {
  if constexpr (Engine::kInteger) {
    const int64_t runs =
        args.w.zero_points || kRows < kBlocking.tile_rows - 2 ? 0 : args.w.step_runs;
    if (runs == 1) return integer_tile<Engine, kBlocking, kRows, 1>(args, row, fetcher);
    if (runs == 2) return integer_tile<Engine, kBlocking, kRows, 2>(args, row, fetcher);
    integer_tile<Engine, kBlocking, kRows, 0>(args, row, fetcher);
  } else {
    float_tile<Engine, kBlocking, kRows>(args, row, fetcher);
  }
}

template <MixedBlocking kBlocking>
GENAI_INLINE auto fetcher_for(const StripArgs& args, int64_t calls) {
  return StripFetcher<kBlocking.strip_panels>(args.next, args.next_code_bytes, calls);
}

// The rows that do not fill a tile are shared among the last ones, in tiles of an even size or 1.
template <class Engine, MixedBlocking kBlocking>
void multiply_strip(const StripArgs& args) {
  constexpr int kRows = kBlocking.tile_rows;
  const int64_t fetches =
      Engine::kInteger ? args.w.steps : kBlocking.strip_words / kWordsBetweenFetches;
  auto fetcher = fetcher_for<kBlocking>(args, ceil_div(args.rows, kRows) * fetches);
  for (int64_t row = 0, left = args.rows; left; left = args.rows - row) {
    if (left >= kRows && !(kRows == 6 && left == 8)) {
      strip_tile<Engine, kBlocking, kRows>(args, row, fetcher), row += kRows;
    } else if (kRows > 4 && left >= 4) {
      strip_tile<Engine, kBlocking, (kRows > 4 ? 4 : 1)>(args, row, fetcher), row += 4;
    } else if (kRows > 2 && left >= 2) {
      strip_tile<Engine, kBlocking, (kRows > 2 ? 2 : 1)>(args, row, fetcher), row += 2;
    } else {
      strip_tile<Engine, kBlocking, 1>(args, row++, fetcher);
    }
  }
}

template <class Engine, MixedBlocking kBlocking, Dtype kElement, int kRows = kBlocking.direct_rows>
constexpr MixedElementKernels element_kernels() {
  if constexpr (kRows == 0) {
    return {Engine::template arrange_x<kElement>,
            {},
            stage<Engine, kBlocking, kElement>,
            Engine::template kMostRuns<kElement>};
  } else {
    MixedElementKernels kernels = element_kernels<Engine, kBlocking, kElement, kRows - 1>();
    kernels.direct[kRows - 1] = direct<Engine, kElement, kRows>;
    return kernels;
  }
}

template <class Engine, MixedBlocking kBlocking, auto kMultiply = multiply_strip<Engine, kBlocking>>
constexpr MixedKernels mixed_kernels() {
  static_assert(kBlocking.strip_words * Engine::kElementsPerWord % 128 == 0, "of whole steps");
  MixedKernels kernels{kBlocking,
                       Engine::kElementsPerWord,
                       element_kernels<Engine, kBlocking, Dtype::i4>(),
                       element_kernels<Engine, kBlocking, Dtype::e2m1>(),
                       {},
                       kMultiply};
  if constexpr (!Engine::kInteger)
    kernels.fp8 = element_kernels<Engine, kBlocking, Dtype::e4m3fn>();
  return kernels;
}

}  // namespace
}  // namespace genai_ops::cpu
