// The GEMM micro-kernel whose lanes run along N. gemm/kernels.h has its contract.
#pragma once

#include <type_traits>

#include "cpu_ops/isa/common/widen_kernels.h"

namespace genai_ops::cpu {
namespace {

// Where a tile gets its weights. The first of several widens them for the rest, between its own
// multiplications.
enum class Source { codes, codes_to_stage, staged };

// What one tile hands on to the next.
struct PanelWalk {
  const PanelArgs& args;
  const uint8_t* ahead;  // The next weights to fetch.
  int64_t ahead_step;    // For each word.
  int64_t row;
};

template <class Engine, Dtype kType, int kRows, Source kSource>
class PanelTile {
 public:
  using Isa = typename Engine::Isa;
  using Words = typename Engine::Words;
  using Widener = typename Engine::template Widener<kType>;

  static void run(PanelWalk& walk) {
    const PanelArgs& args = walk.args;
    PanelTile tile(walk);
    bool accumulate = args.accumulate;
    int64_t block = args.block, left = args.words;
    for (int64_t in_block = args.block_words_left; left; in_block = args.block_words, ++block) {
      const int64_t words = min(in_block, left);
      Words sums[kChains][kRows][kVectors] = {};
      tile.multiply(sums, words);
      float* const totals = args.sums + walk.row * args.sums_stride;
      const auto add_all = [&](auto add) __attribute__((always_inline)) {
        const int64_t stride = args.sums_stride;
        if (accumulate) return write(totals, stride, sums[0], add, GENAI_CALLING(load<Words>));
        write(totals, stride, sums[0], add, [](const void*) { return Words{}; });
      };
      if constexpr (!Engine::kInteger) {
        if (args.scales.x) {
          const float* const x_scales = args.scales.x + block * args.scales.x_stride + walk.row;
          Words w_scales[kVectors];
          read_scales(args.scales, block, w_scales);
          add_all([&](int i, int v, Words sum, Words total) __attribute__((always_inline)) {
            return Isa::fma(sum, w_scales[v] * x_scales[i], total);
          });
        }
      }
      if (Engine::kInteger || !args.scales.x) {
        add_all([](int, int, Words sum, Words total) { return sum + total; });
      }
      left -= words, accumulate = true;
    }
    walk.ahead = tile.ahead_;
  }

 private:
  static constexpr int kVectors = kPanelColumns / Isa::kLanes;
  static constexpr int64_t kCodeBytes = kPanelColumns * Engine::kElementsPerWord;  // Of a word.
  static constexpr int64_t kXLeadWords = 384;
  // A sum takes several clocks, so few rows keep more than one of each.
  static constexpr int kChains = kRows == 1 ? 4 : kRows <= 3 ? 2 : 1;

  GENAI_INLINE explicit PanelTile(const PanelWalk& walk)
      : x_(walk.args.x + walk.row * walk.args.x_words),
        x_step_(walk.args.tile_rows),
        codes_(walk.args.w),
        staged_(walk.args.staged),
        ahead_(walk.ahead),
        ahead_step_(walk.ahead_step) {}

  GENAI_INLINE void multiply(Words (&sums)[kChains][kRows][kVectors], int64_t words) {
#pragma GCC unroll 1
    for (; words >= kChains; words -= kChains) {
      GENAI_UNROLL
      for (int chain = 0; chain < kChains; ++chain) multiply_word(sums[chain]);
    }
#pragma GCC unroll 1
    for (; kChains > 1 && words; --words) multiply_word(sums[0]);
    GENAI_UNROLL
    for (int i = kRows * kVectors; i < kChains * kRows * kVectors; ++i) {
      const int row = i / kVectors % kRows, v = i % kVectors;
      sums[0][row][v] += sums[i / kVectors / kRows][row][v];
    }
  }

  GENAI_INLINE void multiply_word(Words (&sums)[kRows][kVectors]) {
    using Lane = std::conditional_t<Engine::kInteger, uint32_t, float>;
    Words w[kVectors];
    if constexpr (kSource == Source::codes) {
      GENAI_UNROLL
      for (int line = 0; line < kCodeBytes; line += kCacheLine) {
        prefetch_l1(codes_ + line + kPanelLead);
      }
    } else {
      prefetch_l2(ahead_);
      prefetch_l1(x_ + kXLeadWords);
      ahead_ += ahead_step_;
    }
    GENAI_UNROLL
    for (int v = 0; v < kVectors; v += Widener::kVectors) {
      if (kSource != Source::staged) Widener()(codes_ + v * kCodeBytes / kVectors, w + v);
    }
    GENAI_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (kSource == Source::staged) w[v] = load<Words>(staged_ + v * Isa::kLanes);
      if (kSource == Source::codes_to_stage) store(staged_ + v * Isa::kLanes, w[v]);
    }
    GENAI_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Words of_row = splat<Words>(load<Lane>(x_ + i));
      GENAI_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = Engine::multiply_add(of_row, w[v], sums[i][v]);
      }
    }
    x_ += x_step_, codes_ += kCodeBytes, staged_ += kPanelColumns;
  }

  GENAI_INLINE static void read_scales(const DepthScales& scales, int64_t block,
                                       Words (&of_columns)[kVectors]) {
    const int64_t offset = block * scales.w_bytes;
    if (scales.w[0] == scales.w[kPanelColumns - 1]) [[likely]] {
      GENAI_UNROLL
      for (Words& each : of_columns) each = splat<Words>(load<float>(scales.w[0] + offset));
      return;
    }
    float values[kPanelColumns];
    for (int j = 0; j < kPanelColumns; ++j) values[j] = load<float>(scales.w[j] + offset);
    GENAI_UNROLL
    for (int v = 0; v < kVectors; ++v) of_columns[v] = load<Words>(values + v * Isa::kLanes);
  }

  GENAI_INLINE static void write(float* totals, int64_t stride,
                                 const Words (&sums)[kRows][kVectors], auto add, auto earlier) {
    GENAI_UNROLL
    for (int i = 0; i < kRows; ++i, totals += stride) {
      GENAI_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const total = totals + v * Isa::kLanes;
        store(total, add(i, v, sums[i][v], earlier(total)));
      }
    }
  }

  const Word* x_;
  const int64_t x_step_;
  const uint8_t* codes_;
  Word* staged_;
  const uint8_t* ahead_;
  const int64_t ahead_step_;
};

// As many as the registers allow. Widening FP8 takes some of its own.
template <class Engine>
inline constexpr int kPanelTileRows = Engine::kInteger ? 14 : 12;

// For kFewest to kPanelTileRows rows.
template <class Engine, Dtype kType, Source kSource, int kFewest = 1>
GENAI_INLINE void run_panel_tile(PanelWalk& walk, int64_t rows) {
  [&]<int... kMore>(std::integer_sequence<int, kMore...>) {
    static constexpr void (*kByRows[])(PanelWalk&) = {
        PanelTile<Engine, kType, kFewest + kMore, kSource>::run...};
    kByRows[rows - kFewest](walk);
  }(std::make_integer_sequence<int, kPanelTileRows<Engine> + 1 - kFewest>{});
  walk.row += rows;
}

template <class Engine, Dtype kType>
void multiply_panel(const PanelArgs& args) {
  const int64_t rows = args.rows, height = args.tile_rows;
  PanelWalk walk{args, args.next_w, 0, 0};
  if (rows == height) return run_panel_tile<Engine, kType, Source::codes>(walk, rows);
  walk.ahead_step = min(ceil_div(args.next_bytes, ceil_div(rows, height) * args.words), kCacheLine);
  // Rows are shared evenly, so each of several tiles but the last is over half full.
  run_panel_tile<Engine, kType, Source::codes_to_stage, kPanelTileRows<Engine> / 2>(walk, height);
  while (walk.row < rows) {
    run_panel_tile<Engine, kType, Source::staged>(walk, min(height, rows - walk.row));
  }
}

// What `kernels.in_panels` points to. Long slices of K pay for moving the sums in and out.
template <class Engine, Dtype kType>
constexpr GemmKernels for_panels(GemmKernels kernels, int slice_words, int block_columns) {
  kernels.panel = {kType, kPanelTileRows<Engine>, multiply_panel<Engine, kType>};
  kernels.blocking.strip_words = slice_words, kernels.blocking.block_columns = block_columns;
  return kernels;
}

constexpr GemmKernels with_panels(GemmKernels kernels, const GemmKernels& in_panels) {
  kernels.in_panels = &in_panels;
  return kernels;
}

}  // namespace
}  // namespace genai_ops::cpu
