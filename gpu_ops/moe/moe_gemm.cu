// Our own GEMM for experts, which takes every format. As in mixed/mixed_skinny.cu, a lane decodes W
// straight into its matrix registers, and the product is of bf16. That holds any 8-bit code
// exactly.
#include "gpu_ops/mixed/decode.h"
#include "gpu_ops/mixed/wave_sums.h"
#include "gpu_ops/moe/sort_pairs.h"

namespace genai_ops::gpu {
namespace {

constexpr int kRun = kMixedBlockUnit, kOwnRows = WaveSums::kOwnRows;

// A wave has `panels` of 16 rows of W by `bands` of 16 rows of X.
struct Tiling {
  int panels, bands, most_waves;
  bool splits_k;  // Otherwise the waves lie along N.

  // In a lane's step. A tall tile has no registers for two.
  constexpr int runs(Dtype element) const { return bit_width(element) == 4 && splits_k ? 2 : 1; }
  constexpr int rows() const { return bands * kBandRows; }
  constexpr int columns() const { return panels * kBandRows * (splits_k ? 1 : most_waves); }
};
constexpr Tiling kShort{1, 1, kMostWaves, true};
constexpr Tiling kTall{2, kWave == 64 ? 4 : 3, 4, false};  // Fewer lanes have fewer registers.

// Some of an expert's rows. A blank one has the expert -1.
struct Band {
  int32_t expert, start, size, first_row;
};

struct BandTable {
  GENAI_DEVICE void write(int64_t expert, Span span) const {
    const Span own = bands_of(gemm, expert, span, rows);
    for (int32_t i = threadIdx.x; i < own.size; i += kWave) {
      bands[own.start + i] = {i * rows < span.size ? int32_t(expert) : -1, int32_t(span.start),
                              int32_t(span.size), i * rows};
    }
  }

  GroupedGemm gemm;
  int32_t rows;
  Band* bands;
};

// WeightLayout::offset, with no division: every layout's sides are powers of two.
GENAI_DEVICE const uint8_t* address_in(const Operand& w, int row, int byte) {
  const int rows = w.layout.rows, depth = w.layout.depth;
  return w.codes.row(row & -rows) + (row & (rows - 1)) * depth +
         ((byte & -depth) * rows + (byte & (depth - 1)));
}

// What a lane reads of a panel in one step. Past any edge it reads what lies at the edge.
template <Tiling kTiling, Dtype kElement, bool kIsAligned>
struct PanelStep {
  static constexpr int kRuns = kTiling.runs(kElement), kDepth = kRuns * kRun;
  static constexpr int kBytes = bytes_of(kElement, kDepth), kRunWords = kBytes / 4 / kRuns;
  static constexpr bool kMayHaveScales = kElement != Dtype::bf16 && kElement != Dtype::i8;

  GENAI_DEVICE void read(const Operand& w, int first_row, int k, int depth) {
    const int first_byte = min(k, depth - 1) / kDepth * kBytes;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = min(first_row + WaveSums::row(i), int(w.rows) - 1);
      if constexpr (kIsAligned) {
        codes[i] = codes[i].load(address_in(w, row, first_byte));
      } else {
        codes[i] = {};
#pragma unroll
        for (int j = 0; j < kBytes; ++j) {
          const bool is_inside = first_byte + j < bytes_of(kElement, depth);
          codes[i].set(j, is_inside ? *address_in(w, row, first_byte + j) : 0);
        }
      }
#pragma unroll
      for (int run = 0; kMayHaveScales && run < kRuns; ++run) {
        constexpr ScaleBits kOne{127, 0};
        const uint32_t block = w.block.quotient(min(k + run * kRun, depth - 1));
        scales[i][run] = w.scale.data ? ScaleBits::of<kElement>(w, row, block) : kOne;
      }
    }
  }

  GENAI_DEVICE void decode(const Operand& w, int run, bool is_inside,
                           uint32_t (&pairs)[kOwnRows][8]) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      uint32_t words[kRunWords];
#pragma unroll
      for (int j = 0; j < kRunWords; ++j) {
        words[j] = codes[i].words[run * kRunWords + j];
        if (is_fp8(kElement) && w.layout.halved) words[j] = fnuz_as_fn(words[j]);
      }
      if constexpr (kMayHaveScales) CodeRun<kElement>::decode(words, w, scales[i][run], pairs[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if constexpr (kElement == Dtype::bf16) pairs[i][j] = words[j];
        if constexpr (kElement == Dtype::i8) {
          const uint32_t both = words[j / 2] >> j % 2 * 16;
          pairs[i][j] = bf16_pair<true>(int8_t(both), int8_t(both >> 8));
        }
        if (!is_inside) pairs[i][j] = 0;  // What lies there could be a NaN.
      }
    }
  }

  Packed<kBytes, 1> codes[kOwnRows];
  ScaleBits scales[kOwnRows][kRuns];
};

// A wave's sums, from row `row` of X and row `column` of W on.
template <Tiling kTiling, Dtype kElement, bool kIsAligned>
struct WaveTile {
  using Step = PanelStep<kTiling, kElement, kIsAligned>;
  static constexpr int kStep = 4 * Step::kDepth, kPanels = kTiling.panels, kBands = kTiling.bands;

  // Over the steps of K from `first` on, `stride` apart.
  GENAI_DEVICE void multiply(int first, int stride) {
    // Steps that a lane loads before it uses the first.
    constexpr int kAhead = kTiling.splits_k && kIsAligned ? 2 : 1;
    const int own = WaveSums::quarter() * Step::kDepth, depth = group.k;
    for (int k = first; k < depth; k += kAhead * stride) {
      Step steps[kAhead][kPanels];
#pragma unroll
      for (int i = 0; i < kAhead * kPanels; ++i) {
        steps[i / kPanels][i % kPanels].read(group.ws, column + i % kPanels * kBandRows,
                                             k + i / kPanels * stride + own, depth);
      }
#pragma unroll
      for (int i = 0; i < kAhead * Step::kRuns; ++i) {
        const int start = k + i / Step::kRuns * stride, run = i % Step::kRuns;
        if (start < depth) add(steps[i / Step::kRuns], run, start, start + own + run * kRun);
      }
    }
  }

  // The wave's step starts at `start`, and this lane's run at `k`.
  GENAI_DEVICE void add(const Step (&steps)[kPanels], int run, int start, int k) {
    uint32_t w[kPanels][kOwnRows][8];
#pragma unroll
    for (int i = 0; i < kPanels; ++i) steps[i].decode(group.ws, run, k < int(group.k), w[i]);
    const int rows = group.m, stride = group.x.row_bytes;
    const uint8_t* const first = group.x.row(row + WaveSums::row(0)) + 2 * k;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int top = row + band * kBandRows;
      if (top >= rows) break;
      uint32_t x[kOwnRows][8];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        Elements<kRun, Dtype::bf16> values{};
        if (top + WaveSums::row(i) < rows && k < int(group.k)) {
          values = values.load(first + (band * kBandRows + i * kBandRows / kOwnRows) * stride);
        }
#pragma unroll
        for (int j = 0; j < 8; ++j) x[i][j] = values.words[j];
      }
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const auto add_to = [&](WaveSums& to) {
#pragma unroll
          for (int pair = 0; pair < 8; pair += 2) to.add(w[panel], x, pair, rows - top > 8);
        };
        if (!is_fp8(kElement) || !is_block_scaled) {
          add_to(sums[band][panel]);
          continue;
        }
        // A step lies within one block, and so do the wave's rows of W.
        WaveSums part;
        add_to(part);
        const int block = start / kGroupwiseSide;
        const uint8_t* const x_scales = group.x_scale.at(0, block);
        const float w_scale = group.w_scale.get(column / kGroupwiseSide, block);
#pragma unroll
        for (int i = 0; i < 4 * kOwnRows; ++i) {
          const int m = min(top + WaveSums::x_row_of(i / 4, i % 4), rows - 1);
          sums[band][panel].sums[i / 4][i % 4] +=
              part.sums[i / 4][i % 4] * (read<float>(x_scales, m) * w_scale);
        }
      }
    }
  }

  const MixedGroup& group;
  int row, column;
  bool is_block_scaled;
  WaveSums sums[kBands][kPanels] = {};
};

GENAI_DEVICE void write_result(const MixedGemm& gemm, const MixedGroup& group, int m, int n,
                               float total) {
  if (m >= group.m || n >= group.n) return;
  if (group.x_scale.data && !gemm.blocks.depth) total *= group.x_scale.get(m);
  if (group.w_scale.data && !gemm.blocks.depth) total *= group.w_scale.get(n);
  if (group.bias) total += read_float(group.bias, gemm.bias_dtype, n);
  write(group.y.row(m), n, bf16_bits(total));
}

template <Tiling kTiling, Dtype kElement, bool kIsAligned>
GENAI_DEVICE void multiply_tile(const MixedGemm& gemm, const MixedGroup& group, int row,
                                int column) {
  using Tile = WaveTile<kTiling, kElement, kIsAligned>;
  const int wave = threadIdx.x / kWave, waves = blockDim.x / kWave;
  if constexpr (kTiling.splits_k) {
    Tile tile{group, row, column, gemm.blocks.depth > 0};
    tile.multiply(wave * Tile::kStep, waves * Tile::kStep);
    add_across_waves(tile.sums[0][0], [&](int down, int across, float total) {
      write_result(gemm, group, row + down, column + across, total);
    });
  } else {
    Tile tile{group, row, column + wave * kTiling.panels * kBandRows, gemm.blocks.depth > 0};
    if (tile.column >= group.n) return;
    tile.multiply(0, Tile::kStep);
#pragma unroll
    for (int at = 0; at < kTiling.bands * kTiling.panels; ++at) {
      const int band = at / kTiling.panels, panel = at % kTiling.panels;
#pragma unroll
      for (int i = 0; i < 4 * kOwnRows; ++i) {
        write_result(gemm, group, row + band * kBandRows + WaveSums::x_row_of(i / 4, i % 4),
                     tile.column + panel * kBandRows + WaveSums::w_row_of(i / 4, i % 4),
                     tile.sums[band][panel].sums[i / 4][i % 4]);
      }
    }
  }
}

// States what holds for every layer's weight, so that the compiler drops the other cases.
template <Dtype kElement>
GENAI_DEVICE void narrow(Coding& w) {
  w.has_fp8_table = w.scale.swizzled = w.zero.swizzled = false, w.zero.dtype = Dtype::i8;
  if (kElement == Dtype::e4m3fn) w.scale.dtype = Dtype::e8m0;
  w.zero.row_bytes = 1, w.zero.depth_bytes = kScalePanelRows;
  if (kElement != Dtype::i4) w.scale.row_bytes = 1, w.scale.depth_bytes = kScalePanelRows;
}

struct ExpertsWork {
  MixedGemm parts[2];
  int32_t part_count;
  const Band* bands;
  int64_t band_count;
};

// nvcc cannot take a struct as a kernel's template argument.
template <bool kIsTall, Dtype kElement, bool kIsAligned>
GENAI_KERNEL((kIsTall ? kTall : kShort).most_waves* kWave, 2)
void experts_kernel(const GENAI_INDEXED ExpertsWork work) {
  constexpr Tiling kTiling = kIsTall ? kTall : kShort;
  const int shift = work.part_count - 1;
  const MixedGemm& gemm = work.parts[blockIdx.x & shift];
  for (int64_t index = blockIdx.y; index < work.band_count; index += gridDim.y) {
    const Band band = work.bands[index];
    if (band.expert < 0) continue;
    MixedGroup group = gemm.group({band.expert, {band.start, band.size}, 0});
    narrow<kElement>(group.ws);
    for (int64_t column = int64_t{blockIdx.x >> shift} * kTiling.columns(); column < group.n;
         column += (gridDim.x >> shift) * kTiling.columns()) {
      multiply_tile<kTiling, kElement, kIsAligned>(gemm, group, band.first_row, column);
    }
  }
}

template <bool kIsTall, bool kIsAligned>
auto kernel_for(Dtype element) {
  return element == Dtype::bf16   ? experts_kernel<kIsTall, Dtype::bf16, kIsAligned>
         : element == Dtype::i8   ? experts_kernel<kIsTall, Dtype::i8, kIsAligned>
         : element == Dtype::i4   ? experts_kernel<kIsTall, Dtype::i4, kIsAligned>
         : element == Dtype::e2m1 ? experts_kernel<kIsTall, Dtype::e2m1, kIsAligned>
                                  : experts_kernel<kIsTall, Dtype::e4m3fn, kIsAligned>;
}

// Whether a lane can load its step whole. A packed weight is padded for that.
bool is_in_chunks(const MixedGemm& gemm) {
  const bool is_padded = gemm.w_layout.depth % kChunk == 0;
  return is_aligned(gemm.whole.w, gemm.grouping.w_step) &&
         (is_padded || (!gemm.w_layout.is_tiled() && gemm.whole.k % kRun == 0));
}

class OwnGemms : public ExpertGemms {
 public:
  OwnGemms(const Queue& queue, std::span<const Stage> stages, bool is_tall)
      : queue_(queue), stages_(stages) {
    for (const Stage& stage : stages) {
      for (const MixedGemm& part : stage.parts) {
        if (is_in_chunks(part) && !(is_tall && part.w_layout == k4x64)) continue;
        is_tall &= is_in_chunks(part);
        if (part.grouping.count * part.whole.n * part.whole.k < kCostlyCopy) continue;
        queue.warn(std::string("this takes a slower kernel, since a weight ") +
                   (part.w_layout.is_tiled()
                        ? "is packed for a CPU; move it with .to()"
                        : "has a K that is no multiple of 16, or is not aligned"));
      }
    }
    tiling_ = is_tall ? kTall : kShort;
    const MixedGemm& any = stages[0].parts[0];
    const int64_t experts = any.grouping.count;
    band_count_ = experts ? first_band(experts, any.whole.m, tiling_.rows()) : 0;
    bands_ = queue.allocate_array<Band>(band_count_);
  }

  void sort(const SortWork& work) const override {
    sort_pairs(queue_, work, BandTable{stages_[0].parts[0], tiling_.rows(), bands_});
  }

  void multiply(size_t stage) const override {
    const std::vector<MixedGemm>& parts = stages_[stage].parts;
    const MixedGemm& first = parts[0];
    const int depth = 4 * kRun * tiling_.runs(first.w_dtype);
    const int waves = tiling_.splits_k ? std::clamp<int64_t>(ceil_div(first.whole.k, 2 * depth), 1,
                                                             kShort.most_waves)
                                       : tiling_.most_waves;
    const auto kernel = !tiling_.splits_k ? kernel_for<true, true>(first.w_dtype)
                        : is_in_chunks(first) && is_in_chunks(parts.back())
                            ? kernel_for<false, true>(first.w_dtype)
                            : kernel_for<false, false>(first.w_dtype);
    Step step(tiling_.splits_k ? kMoeShort : kMoeTall, tiling_.rows(), tiling_.columns(), depth, 0);
    step.k_slices = 1;
    const int32_t count = parts.size();
    launch(queue_, step, kernel, {count * ceil_div(first.whole.n, tiling_.columns()), band_count_},
           waves * kWave, ExpertsWork{{first, parts.back()}, count, bands_, band_count_});
  }

 private:
  const Queue& queue_;
  std::span<const Stage> stages_;
  Tiling tiling_;
  Band* bands_;
  int64_t band_count_;
};

}  // namespace

std::unique_ptr<ExpertGemms> plan_own_gemms(const Queue& queue, std::span<const Stage> stages,
                                            bool is_tall) {
  return std::make_unique<OwnGemms>(queue, stages, is_tall);
}

}  // namespace genai_ops::gpu
