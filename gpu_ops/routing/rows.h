// How the kernels that move rows share them out: a wave takes a chunk of one row.
#pragma once

#include "gpu_ops/elements.h"

namespace genai_ops::gpu {

inline constexpr int kRowWaves = 4, kRowThreads = kRowWaves * kWave;
inline constexpr int kRowVector = 8;  // The elements in a load, where alignment allows.

// Whether each row is whole vectors of `elements`, at addresses that suit a 16-byte load.
inline bool has_vectors(const Matrix& x, const Matrix& y, int64_t columns, int64_t elements) {
  const int64_t addresses = reinterpret_cast<intptr_t>(x.data) | reinterpret_cast<intptr_t>(y.data);
  return columns % elements == 0 && (addresses | x.row_bytes | y.row_bytes) % 16 == 0;
}

// A row of no columns has one chunk, so that its index is still checked.
struct RowChunks {
  RowChunks(int64_t row_count, int64_t columns, int64_t chunk_columns)
      : rows(row_count), across(std::max<int64_t>(ceil_div(columns, chunk_columns), 1)) {}

  Grid grid() const { return {ceil_div(rows, kRowWaves), across}; }

  // Calls body(row, chunk) in every lane of this wave, for each of its chunks.
  template <class Body>
  GENAI_DEVICE void each(const Body& body) const {
    for (int64_t row = blockIdx.x * kRowWaves + threadIdx.x / kWave; row < rows;
         row += gridDim.x * kRowWaves) {
      for (int64_t chunk = blockIdx.y; chunk < across; chunk += gridDim.y) body(row, chunk);
    }
  }

  int64_t rows, across;
};

}  // namespace genai_ops::gpu
