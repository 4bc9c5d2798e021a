// The matrix instruction of the kernels that decode W into registers.
#pragma once

#include "gpu_ops/mixed/kernels.h"
#include "gpu_ops/platform.h"

namespace genai_ops::gpu {

inline constexpr int kMostWaves = 8;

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

// For a block whose waves have shared out K. It calls write(a row of X, a row of W, their sum).
template <class Write>
GENAI_DEVICE void add_across_waves(const WaveSums& sums, const Write& write) {
  __shared__ float partial_sums[kMostWaves][kBandRows][kBandRows + 1];
  const int wave = threadIdx.x / kWave, waves = blockDim.x / kWave;
#pragma unroll
  for (int i = 0; i < 4 * WaveSums::kOwnRows; ++i) {
    partial_sums[wave][sums.x_row_of(i / 4, i % 4)][sums.w_row_of(i / 4, i % 4)] =
        sums.sums[i / 4][i % 4];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kBandRows * kBandRows; i += blockDim.x) {
    float total = 0;
    for (int each = 0; each < waves; ++each)
      total += partial_sums[each][i / kBandRows][i % kBandRows];
    write(i / kBandRows, i % kBandRows, total);
  }
  __syncthreads();
}

}  // namespace genai_ops::gpu
