// Every quantize and pointwise op, for one launch shape.
#pragma once

#include "gpu_ops/quantize/candidates.h"
#include "gpu_ops/quantize/tiles.h"
#include "gpu_ops/quantize/whole.h"

namespace genai_ops::gpu {

template <class Shape>
void quantize_shaped(const Queue& queue, const QuantizeProblem& p) {
  const Encoder encoder(p);
  if (p.granularity == Granularity::row) {
    return launch_tiles<Shape>(queue, p, encoder, 1, p.by_row.q_columns, 1);
  }
  if (p.granularity == Granularity::block) {
    return launch_tiles<Shape>(queue, p, encoder, std::min(p.by_block.rows, p.rows),
                               std::min(p.by_block.columns, p.columns),
                               ceil_div(p.columns, p.by_block.columns));
  }
  constexpr int64_t kSmallTensor = 32768;  // One block takes it faster than two launches.
  const auto& whole = p.by_tensor;
  if (p.granularity == Granularity::tensor && whole.finds_scale && whole.encodes &&
      !whole.batch.data && p.rows * p.columns > 0 && p.rows * p.columns <= kSmallTensor) {
    return launch_tiles<Shape>(queue, p, encoder, p.rows, p.columns, 1);
  }
  launch_whole<Shape>(queue, p, encoder);
}

template <class Shape>
void dequantize_shaped(const Queue& queue, const DequantizeProblem& p) {
  const Dequantize<Shape::kVector> op{{}, p, fp8_format(p.q_dtype)};
  launch_pointwise<Shape>(queue, op, p.rows, p.columns);
}

template <class Shape>
void silu_mul_shaped(const Queue& queue, const SiluMulProblem& p) {
  with_float_dtype(p.dtype, [&]<Dtype kType>() {
    const SiluMul<Shape::kVector, kType> op{{}, p, queue.clamp_flag()};
    launch_pointwise<Shape>(queue, op, p.rows, p.columns);
  });
}

template <class Shape>
ShapedOps shaped_ops() {
  return {quantize_shaped<Shape>, dequantize_shaped<Shape>, silu_mul_shaped<Shape>};
}

}  // namespace genai_ops::gpu
