// One kernel for every op that visits each element once, and the plainest such ops.
#pragma once

#include "gpu_ops/dependents.h"
#include "gpu_ops/quantize/silu.h"
#include "gpu_ops/quantize/walk.h"
#include "gpu_ops/wave.h"

namespace genai_ops::gpu {

// An op has load(place), use(what that gave, place), and begin() and end() for each thread.
struct PointwiseOp {
  GENAI_DEVICE void begin() {}
  GENAI_DEVICE void end() {}
};

template <class Shape, class Op>
GENAI_KERNEL(Shape::kThreads, Shape::kWavesPerEu)
void pointwise(Op op, Walk<Shape::kVector> walk, int64_t rows, int64_t batches) {
  let_the_next_kernel_start();
  op.begin();
  for (int64_t batch = blockIdx.x; batch < batches; batch += gridDim.x) {
    const Place first = walk.at(batch * Shape::kThreads * Shape::kLoads + threadIdx.x);
    decltype(op.load(first)) loaded[Shape::kLoads] = {};
    Place at = first;
#pragma unroll
    for (int i = 0; i < Shape::kLoads; ++i, walk.advance(at)) {
      if (at.row < rows) loaded[i] = op.load(at);
    }
    at = first;
#pragma unroll
    for (int i = 0; i < Shape::kLoads; ++i, walk.advance(at)) {
      if (at.row < rows) op.use(loaded[i], at);
    }
  }
  op.end();
}

template <class Shape>
constexpr int64_t batches_of(int64_t rows, int64_t columns) {
  return ceil_div(rows * columns, Shape::kThreads * Shape::kLoads * Shape::kVector);
}

template <class Shape, class Op>
void launch_pointwise(const Queue& queue, const Op& op, int64_t rows, int64_t columns,
                      int64_t most_blocks = INT64_MAX) {
  if (columns == 0) return;
  const int64_t batches = batches_of<Shape>(rows, columns);
  launch(queue, "pointwise", pointwise<Shape, Op>, {std::min(batches, most_blocks)},
         Shape::kThreads, op, Walk<Shape::kVector>(columns, Shape::kThreads), rows, batches);
}

template <int kVector>
struct Dequantize : PointwiseOp {
  struct Loaded {
    Packed<kVector, 1> codes;
    float scale;
  };

  GENAI_DEVICE Loaded load(Place at) const {
    return {Packed<kVector, 1>::load(p.q.row(at.row) + at.column),
            p.scale.get(at.row / p.block_rows, at.column / p.block_columns)};
  }

  GENAI_DEVICE void use(const Loaded& in, Place at) const {
    Elements<kVector, Dtype::bf16> y{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      y.set(i, bf16_bits(fp8_value(format, in.codes.get(i)) * in.scale));
    }
    y.store(p.y.row(at.row) + at.column * size_of(Dtype::bf16));
  }

  DequantizeProblem p;
  Fp8Format format;
};

template <int kVector, Dtype kType>
struct SiluMul : PointwiseOp {
  using Raw = Elements<kVector, kType>;
  struct Loaded {
    Raw x, up;
  };

  GENAI_DEVICE void begin() {
    if (p.valid_rows.data) p.rows = checked_count(p.valid_rows, 0, p.rows, clamp_flag);
  }

  // Zeros give zeros.
  GENAI_DEVICE Loaded load(Place at) const {
    if (at.row >= p.rows) return {};
    const int64_t offset = at.column * size_of(kType);
    return {Raw::load(p.x.row(at.row) + offset), Raw::load(p.up.row(at.row) + offset)};
  }

  GENAI_DEVICE void use(const Loaded& in, Place at) const {
    Raw y{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float value = silu(value_of(kType, in.x.get(i))) * value_of(kType, in.up.get(i));
      y.set(i, rounded_bits(kType, value));
    }
    y.store(p.y.row(at.row) + at.column * size_of(kType));
  }

  SiluMulProblem p;
  int32_t* clamp_flag;
};

}  // namespace genai_ops::gpu
