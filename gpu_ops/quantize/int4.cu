// Quantizes to INT4. Each thread takes one block of a row.
#include "core/int4.h"

#include "gpu_ops/elements.h"
#include "gpu_ops/ops.h"

namespace genai_ops::gpu {
namespace {

constexpr int kThreads = 256;

template <Dtype kInput>
GENAI_KERNEL(kThreads, 1)
void int4_kernel(Int4Problem p) {
  const uint64_t blocks = p.k / p.block;
  for (uint64_t i = blockIdx.x * kThreads + threadIdx.x; i < p.rows * blocks;
       i += gridDim.x * kThreads) {
    const int64_t row = i / blocks, index = i - row * blocks;
    const uint8_t* const x = p.x.row(row) + index * p.block * size_of(kInput);
    const auto value = [&](int at) { return read_float(x, kInput, at); };
    const float scale = store_int4_scale(p, row, index, fitted_int4_scale<float>(p, index, value));
    const auto code = [&](int at) { return int(int4_code(value(at), scale)) & 15; };
    uint8_t* const q = p.q.row(row) + index * p.block / 2;
    for (int at = 0; at < p.block; at += 2) q[at / 2] = code(at) | code(at + 1) << 4;
  }
}

}  // namespace

void quantize_int4(const Queue& queue, const Int4Problem& p) {
  const auto kernel = p.x_dtype == Dtype::f32   ? int4_kernel<Dtype::f32>
                      : p.x_dtype == Dtype::f16 ? int4_kernel<Dtype::f16>
                                                : int4_kernel<Dtype::bf16>;
  launch(queue, "quantize", kernel, {ceil_div(p.rows * (p.k / p.block), kThreads)}, kThreads, p);
}

}  // namespace genai_ops::gpu
