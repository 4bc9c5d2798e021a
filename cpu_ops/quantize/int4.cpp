// Quantizes to INT4. A vector's lanes are rows, so each block's sums keep their order.
#include "core/int4.h"

#include "cpu_ops/isa/common/vectors.h"
#include "cpu_ops/ops.h"
#include "cpu_ops/parallel.h"

namespace genai_ops::cpu {
namespace {

constexpr int kLanes = 4;
using Floats = Vector<float, kLanes>;
using Codes = Vector<int32_t, kLanes>;

void quantize_block(const Kernels& kernels, const Int4Problem p, int64_t row, int64_t index) {
  const int lanes = std::min<int64_t>(kLanes, p.rows - row);
  Floats values[kLongestInt4Block];
  for (int lane = 0; lane < kLanes; ++lane) {
    float widened[kLongestInt4Block];
    const uint8_t* const x = p.x.row(row + std::min(lane, lanes - 1));
    kernels.quantize.multiply_row[p.x_dtype][Dtype::f32](
        x + bytes_of(p.x_dtype, index * p.block), 1, reinterpret_cast<uint8_t*>(widened), p.block);
    for (int i = 0; i < p.block; i += kLanes) values[i + lane] = load<Floats>(widened + i);
  }
  for (int i = 0; i < p.block; i += kLanes) transpose_square(values + i);

  Floats scale = fitted_int4_scale<Floats>(p, index, [&](int i) { return values[i]; });
  for (int lane = 0; lane < lanes; ++lane) {
    scale[lane] = store_int4_scale(p, row + lane, index, scale[lane]);
  }
  const auto code = [&](int i) {
    return __builtin_convertvector(int4_code(values[i], scale), Codes);
  };
  for (int i = 0; i < p.block; i += 2) {
    const Codes pairs = (code(i) & 15) | (code(i + 1) & 15) << 4;
    for (int lane = 0; lane < lanes; ++lane)
      p.q.row(row + lane)[(index * p.block + i) / 2] = pairs[lane];
  }
}

}  // namespace

void quantize_int4(const Kernels& kernels, const Int4Problem& p, int threads) {
  const int64_t bands = p.k ? ceil_div(p.rows, kLanes) : 0;
  parallel_for(bands, threads_for(32.0 * p.rows * p.k, threads), [&](int64_t band) {
    for (int64_t index = 0; index < p.k / p.block; ++index) {
      quantize_block(kernels, p, band * kLanes, index);
    }
  });
}

}  // namespace genai_ops::cpu
