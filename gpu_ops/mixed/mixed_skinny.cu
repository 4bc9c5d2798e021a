// The mixed-input GEMM for the few rows of decoding. A block takes 16 rows of W, and its waves
// share out K. Each lane loads 16 bytes of codes, and decodes them straight into its matrix
// registers.
#include "gpu_ops/mixed/decode.h"
#include "gpu_ops/mixed/kernels.h"

namespace genai_ops::gpu {
namespace {

constexpr int kMostWaves = 8, kRun = kMixedBlockUnit;

// A wave's sums of 16 rows of W with 16 of X. Four lanes share each row, and take a quarter of its
// step each. The order of K does not matter, since it is the same for both.
struct WaveSums {
  static constexpr int kOwnRows = 4 * kBandRows / kWave;

  GENAI_DEVICE static int lane() { return threadIdx.x % kWave; }
#ifdef __HIP__
  GENAI_DEVICE static int row(int) { return lane() % 16; }
  GENAI_DEVICE static int quarter() { return lane() / 16; }
  GENAI_DEVICE static int w_row_of(int, int sum) { return 4 * quarter() + sum; }
  GENAI_DEVICE static int x_row_of(int, int) { return row(0); }

  // Adds the products of pairs `first` and the next.
  GENAI_DEVICE void add(const uint32_t (&w)[1][8], const uint32_t (&x)[1][8], int first, bool) {
    const auto four = [&](const uint32_t* pairs) {
      using Shorts = short __attribute__((ext_vector_type(4)));
      return __builtin_bit_cast(Shorts, uint64_t{pairs[first + 1]} << 32 | pairs[first]);
    };
    sums[0] = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(four(w[0]), four(x[0]), sums[0], 0, 0, 0);
  }

  float __attribute__((ext_vector_type(4))) sums[kOwnRows] = {};
#else
  GENAI_DEVICE static int row(int own) { return lane() / 4 + 8 * own; }
  GENAI_DEVICE static int quarter() { return lane() % 4; }
  GENAI_DEVICE static int w_row_of(int, int sum) { return row(sum / 2); }
  GENAI_DEVICE static int x_row_of(int own, int sum) { return 8 * own + 2 * quarter() + sum % 2; }

  GENAI_DEVICE void add(const uint32_t (&w)[2][8], const uint32_t (&x)[2][8], int first,
                        bool has_9_rows) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i && !has_9_rows) break;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
          : "r"(w[0][first]), "r"(w[1][first]), "r"(w[0][first + 1]), "r"(w[1][first + 1]),
            "r"(x[i][first]), "r"(x[i][first + 1]));
    }
  }

  float sums[kOwnRows][4] = {};
#endif
};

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

  __shared__ float partial_sums[kMostWaves][kBandRows][kBandRows + 1];
#pragma unroll
  for (int i = 0; i < 4 * WaveSums::kOwnRows; ++i) {
    partial_sums[wave][sums.x_row_of(i / 4, i % 4)][sums.w_row_of(i / 4, i % 4)] =
        sums.sums[i / 4][i % 4];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kBandRows * kBandRows; i += blockDim.x) {
    const int64_t m = row + i / kBandRows, n = column + i % kBandRows;
    if (m >= group.m || n >= group.n) continue;
    float total = 0;
    for (int each = 0; each < waves; ++each)
      total += partial_sums[each][i / kBandRows][i % kBandRows];
    if (group.x_scale.data) total *= group.x_scale.get(m);
    if (group.w_scale.data) total *= group.w_scale.get(n);
    if (group.bias) total += read_float(group.bias, gemm.bias_dtype, n);
    write_bits(group.y.row(m), gemm.y_dtype, n, rounded_bits(gemm.y_dtype, total));
  }
  __syncthreads();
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
