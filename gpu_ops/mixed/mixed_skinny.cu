// The mixed-input GEMM for the few rows of decoding. A block takes 16 rows of W, and its waves
// share out K. Each lane loads 16 bytes of codes, and decodes them straight into its matrix
// registers.
#include "gpu_ops/mixed/decode.h"
#include "gpu_ops/mixed/wave_sums.h"

namespace genai_ops::gpu {
namespace {

constexpr int kRun = kMixedBlockUnit;

// What a lane reads of W in one step. Past any edge it reads what lies at the edge.
template <Dtype kElement, bool kIsAligned>
struct LaneStep {
  using Run = CodeRun<kElement>;
  static constexpr int kRuns = 4 / Run::kWords, kDepth = kRuns * kRun, kRows = WaveSums::kOwnRows;

  GENAI_DEVICE void read(const Operand& w, int64_t first_row, int k, int depth) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = min(first_row + WaveSums::row(i), w.rows - 1);
      if constexpr (kIsAligned)
        codes[i] = Chunk::load(w.codes.row(row) + min(k, depth - 1) / kDepth * kChunk);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int first = min(k + run * kRun, depth - kRun);
        scales[i][run] = ScaleBits::of<kElement>(w, row, w.block.quotient(first));
#pragma unroll
        for (int j = 0; !kIsAligned && j < Run::kWords; ++j) {
          codes[i].words[run * Run::kWords + j] = w.word(row, first / kRun * Run::kWords + j);
        }
      }
    }
  }

  GENAI_DEVICE void multiply(const MixedGroup& group, int64_t first_row, int k,
                             WaveSums& sums) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run, k += kRun) {
      uint32_t w[kRows][8], x[kRows][8];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int64_t row = first_row + WaveSums::row(i);
        Elements<kRun, Dtype::bf16> values{};
        if (row < group.m && k < group.k) values = values.load(group.x.row(row) + 2 * k);
        Run::decode(codes[i].words + run * Run::kWords, group.ws, scales[i][run], w[i]);
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          x[i][j] = values.words[j];
          if (k >= group.k) w[i][j] = 0;  // What lies there could overflow, and make a NaN.
        }
      }
#pragma unroll
      for (int pair = 0; pair < 8; pair += 2) sums.add(w, x, pair, group.m - first_row > 8);
    }
  }

  Chunk codes[kRows];
  ScaleBits scales[kRows][kRuns];
};

template <Dtype kElement, bool kIsAligned>
GENAI_DEVICE void multiply_tile(const MixedGemm& gemm, const MixedGroup& group, int64_t row,
                                int64_t column) {
  using Step = LaneStep<kElement, kIsAligned>;
  // Steps that a lane loads before it uses the first, so that a block has 16 KiB or more in flight.
  constexpr int kAhead = kIsAligned ? 2 : 1, kStep = 4 * Step::kDepth;
  const int wave = threadIdx.x / kWave, waves = blockDim.x / kWave, depth = group.k;
  const int own = WaveSums::quarter() * Step::kDepth, stride = waves * kStep;
  WaveSums sums;
  for (int k = wave * kStep; k < depth; k += kAhead * stride) {
    Step steps[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) steps[i].read(group.ws, column, k + i * stride + own, depth);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (k + i * stride < depth) steps[i].multiply(group, row, k + i * stride + own, sums);
    }
  }

  add_across_waves(sums, [&](int down, int across, float total) {
    const int64_t m = row + down, n = column + across;
    if (m >= group.m || n >= group.n) return;
    if (group.x_scale.data) total *= group.x_scale.get(m);
    if (group.w_scale.data) total *= group.w_scale.get(n);
    if (group.bias) total += read_float(group.bias, gemm.bias_dtype, n);
    write_bits(group.y.row(m), gemm.y_dtype, n, rounded_bits(gemm.y_dtype, total));
  });
}

template <Dtype kElement, bool kIsAligned>
GENAI_KERNEL(kMostWaves* kWave, 2)
void skinny_kernel(MixedGemm gemm, GroupTable table, Divisor group_bands) {
  for (int64_t band = blockIdx.y; band < table.band_count; band += gridDim.y) {
    const int32_t even = group_bands.quotient(band);
    const GroupTable::Band own =
        table.bands ? table.bands[band]
                    : GroupTable::Band{even, int32_t(band - even * group_bands.value)};
    if (own.group < 0) return;
    const MixedGroup group = gemm.group(table.place(own.group));
    for (int64_t column = int64_t{blockIdx.x} * kBandRows; column < group.n;
         column += gridDim.x * kBandRows) {
      multiply_tile<kElement, kIsAligned>(gemm, group, int64_t{own.index} * kBandRows, column);
    }
  }
}

template <bool kIsAligned>
auto kernel_for(Dtype element) {
  return element == Dtype::i4     ? skinny_kernel<Dtype::i4, kIsAligned>
         : element == Dtype::e2m1 ? skinny_kernel<Dtype::e2m1, kIsAligned>
                                  : skinny_kernel<Dtype::e4m3fn, kIsAligned>;
}

}  // namespace

void skinny_mixed_gemm(const Queue& queue, const MixedGemm& gemm, const GroupTable& table) {
  if (table.band_count > INT32_MAX)
    throw std::length_error("X has over 2^35 rows, which is too many");
  const int64_t step = 4 * kChunk * 8 / bit_width(gemm.w_dtype);
  const int waves = std::min<int64_t>(ceil_div(gemm.whole.k, 2 * step), kMostWaves);
  Step launched("mixed_skinny", kBandRows, kBandRows, step, 0);
  launched.k_slices = 1;
  launch(queue, launched,
         has_aligned_rows(gemm) ? kernel_for<true>(gemm.w_dtype) : kernel_for<false>(gemm.w_dtype),
         {ceil_div(gemm.whole.n, kBandRows), table.band_count}, waves * kWave, gemm, table,
         Divisor(std::min<int64_t>(ceil_div(gemm.whole.m, kBandRows), INT32_MAX)));
}

}  // namespace genai_ops::gpu
