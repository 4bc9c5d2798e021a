#include <cstring>

#include "core/memory.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {

void copy(const Kernels& kernels, const CopyProblem& p, int threads) {
  const int64_t columns = p.columns(), size = size_of(p.to.dtype);
  const int64_t from_step = p.from.stride_bytes[3], to_step = p.to.stride_bytes[3];
  const int64_t run = from_step == size_of(p.from.dtype) && to_step == size ? columns : 1;
  parallel_for(p.rows(), threads_for(2.0 * p.rows() * columns * size, threads), [&](int64_t row) {
    const uint8_t* const from = p.at(p.from, row, 0);
    uint8_t* const to = p.at(p.to, row, 0);
    for (int64_t i = 0; i < columns; i += run) {
      if (p.from.dtype == p.to.dtype) {
        std::memcpy(to + i * to_step, from + i * from_step, run * size);
      } else {
        kernels.quantize.multiply_row[p.from.dtype][p.to.dtype](from + i * from_step, 1,
                                                                to + i * to_step, run);
      }
    }
  });
}

}  // namespace genai_ops::cpu
