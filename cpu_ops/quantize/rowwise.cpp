// Quantization and dequantization with one scale a row.
#include <cstring>

#include "core/random.h"
#include "cpu_ops/memory.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"
#include "cpu_ops/quantize/scale.h"

namespace genai_ops::cpu {

void quantize(const Kernels& kernels, const QuantizeProblem& p, int threads) {
  const auto encode = (p.seed ? kernels.encode_stochastic : kernels.encode)[p.x_dtype][p.q_dtype];
  const float cap = p.amax_cap ? read<float>(p.amax_cap) : kNoCap;
  parallel_for(p.rows, threads_for(4.0 * p.rows * p.q_columns, threads), [&](int64_t row) {
    const bool is_padding =
        p.valid_rows &&
        row % p.rows_per_matrix >= read<int64_t>(p.valid_rows, row / p.rows_per_matrix);
    const int64_t count = is_padding ? 0 : p.columns;
    const uint8_t* x = p.x.data + row * p.x.row_bytes;
    uint8_t* q = p.q.data + row * p.q.row_bytes;
    const float amax = kernels.amax[p.x_dtype](x, count);
    p.scale[row] = row_scale(amax, p.amax_floor, cap, p.q_dtype);
    encode({.x = x,
            .q = q,
            .count = count,
            .scale = p.scale[row],
            .amax = amax,
            .next_x = x + p.x.row_bytes,
            .key = p.seed ? row_key(*p.seed, row) : 0});
    if (count < p.q_columns) std::memset(q + count, 0, p.q_columns - count);
  });
}

void dequantize(const Kernels& kernels, const DequantizeProblem& p, int threads) {
  parallel_for(p.rows, threads_for(3.0 * p.rows * p.columns, threads), [&](int64_t row) {
    kernels.dequantize[p.q_dtype](p.q.data + row * p.q.row_bytes, read<float>(p.scale, row),
                                  p.y.data + row * p.y.row_bytes, p.columns);
  });
}

}  // namespace genai_ops::cpu
