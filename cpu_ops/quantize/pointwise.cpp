// Dequantization and activations.
#include <cstring>

#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

// Calls body(row, first column, columns) on pieces of rows, so that a few long rows are shared too.
template <class Body>
void for_pieces(int64_t rows, int64_t columns, int threads, const Body& body) {
  constexpr int64_t kPiece = 8192;
  const int64_t across = ceil_div(columns, kPiece);
  parallel_for(rows * across, threads, [&](int64_t index) {
    const int64_t column = index % across * kPiece;
    body(index / across, column, std::min(kPiece, columns - column));
  });
}

}  // namespace

void dequantize(const Kernels& kernels, const DequantizeProblem& p, int threads) {
  const auto kernel = kernels.quantize.dequantize[p.q_dtype];
  threads = threads_for(3.0 * p.rows * p.columns, threads);
  for_pieces(p.rows, p.columns, threads, [&](int64_t row, int64_t column, int64_t count) {
    const int64_t band = row / p.block_rows, end = column + count;
    for (int64_t block = column / p.block_columns; column < end; ++block) {
      const int64_t next = std::min(end, (block + 1) * p.block_columns);
      kernel(p.q.row(row) + column, p.scale.get(band, block),
             p.y.row(row) + column * size_of(Dtype::bf16), next - column);
      column = next;
    }
  });
}

void silu_mul(const Kernels& kernels, const SiluMulProblem& p, int threads) {
  const int64_t size = size_of(p.dtype);
  threads = threads_for(8.0 * p.rows * p.columns, threads);
  // Rows of padding cost little, so the two kinds are shared out separately.
  const int64_t filled = p.valid_rows.data ? p.valid_rows.clamped(0, 0, p.rows) : p.rows;
  for_pieces(filled, p.columns, threads, [&](int64_t row, int64_t column, int64_t count) {
    const int64_t at = column * size;
    kernels.quantize.silu_mul[p.dtype](p.x.row(row) + at, p.up.row(row) + at, p.y.row(row) + at,
                                       count);
  });
  for_pieces(p.rows - filled, p.columns, threads, [&](int64_t row, int64_t column, int64_t count) {
    std::memset(p.y.row(filled + row) + column * size, 0, count * size);
  });
}

}  // namespace genai_ops::cpu
