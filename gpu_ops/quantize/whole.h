// Quantization whose scales span every row. By column, the largest magnitudes gather in the scales'
// own memory, become scales there, and are then divided by. For the tensor, one launch finds the
// largest magnitude of each block, and the blocks of the next each find the scale from those.
#pragma once

#include "gpu_ops/quantize/encoder.h"
#include "gpu_ops/quantize/pointwise.h"

namespace genai_ops::gpu {

template <Dtype kType, int kCount, int kSize>
GENAI_DEVICE void widen(const Packed<kCount, kSize>& raw, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = value_of(kType, raw.get(i));
}

// The whole block must call it, once.
GENAI_DEVICE uint32_t largest_in_block(uint32_t value) {
  __shared__ uint32_t of_waves[1024 / kWave];
  value = largest_in_lanes(value, kWave);
  if (threadIdx.x % kWave == 0) of_waves[threadIdx.x / kWave] = value;
  __syncthreads();
  for (uint32_t wave = 0; wave < blockDim.x / kWave; ++wave) value = max(value, of_waves[wave]);
  return value;
}

// Those of a scan's blocks.
struct Amaxes {
  uint32_t* data = nullptr;
  uint32_t count = 0;
};

// The whole block must call it, once. It also stores a scale that the caller does not have.
GENAI_DEVICE float tensor_scale(const QuantizeProblem& p, const Encoder& encoder, Amaxes amaxes) {
  const QuantizeProblem::ByTensor& whole = p.by_tensor;
  if (!whole.finds_scale && !whole.given_scale) return p.scale.get(0);
  float scale;
  if (whole.finds_scale) {
    uint32_t amax = 0;
    for (uint32_t i = threadIdx.x; i < amaxes.count; i += blockDim.x)
      amax = max(amax, amaxes.data[i]);
    scale = encoder.factor(largest_in_block(amax));
  } else {
    scale = read<float>(whole.given_scale) * whole.given_factor;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) p.scale.set(0, 0, scale);
  return scale;
}

template <int kVector, Dtype kType>
struct ScanTensor : PointwiseOp {
  using Raw = Elements<kVector, kType>;

  GENAI_DEVICE void begin() {
    const int64_t rows_per_entry = p.by_tensor.rows_per_entry;
    if (!p.by_tensor.batch.data) return;
    p.rows =
        checked_count(p.by_tensor.batch, 0, p.rows / rows_per_entry, clamp_flag) * rows_per_entry;
  }

  GENAI_DEVICE Raw load(Place at) const {
    return at.row < p.rows ? Raw::load(p.x.row(at.row) + at.column * size_of(kType)) : Raw{};
  }

  GENAI_DEVICE void use(const Raw& raw, Place) {
    float values[kVector];
    widen<kType>(raw, values);
    amax = raise_amax(amax, values);
  }

  GENAI_DEVICE void end() {
    amax = largest_in_block(amax);
    if (threadIdx.x == 0) amaxes[blockIdx.x] = amax;
  }

  QuantizeProblem p;
  int32_t* clamp_flag;
  uint32_t* amaxes;
  uint32_t amax;
};

// For where nothing is encoded.
struct StoreTensorScale : PointwiseOp {
  GENAI_DEVICE void begin() { tensor_scale(p, encoder, amaxes); }
  GENAI_DEVICE int load(Place) const { return 0; }
  GENAI_DEVICE void use(int, Place) const {}

  QuantizeProblem p;
  Encoder encoder;
  Amaxes amaxes;
};

// Each thread takes one vector of each of `height` rows.
template <class Shape, Dtype kType>
GENAI_KERNEL(Shape::kThreads, Shape::kWavesPerEu)
void scan_columns(QuantizeProblem p, Walk<Shape::kVector> walk, int64_t height) {
  using Raw = Elements<Shape::kVector, kType>;
  for (int64_t i = blockIdx.x * Shape::kThreads + threadIdx.x;; i += gridDim.x * Shape::kThreads) {
    const auto [band, column] = walk.at(i);
    if (band * height >= p.rows) return;
    uint32_t amaxes[Shape::kVector] = {};
#pragma unroll Shape::kLoads
    for (int64_t row = band * height; row < min((band + 1) * height, p.rows); ++row) {
      const Raw raw = Raw::load(p.x.row(row) + column * size_of(kType));
#pragma unroll
      for (int j = 0; j < Shape::kVector; ++j) {
        amaxes[j] = max(amaxes[j], magnitude_bits(value_of(kType, raw.get(j))));
      }
    }
#pragma unroll
    for (int j = 0; j < Shape::kVector; ++j) {
      atomicMax(reinterpret_cast<uint32_t*>(p.scale.data) + column + j, amaxes[j]);
    }
  }
}

struct AmaxesToScales : PointwiseOp {
  GENAI_DEVICE uint32_t load(Place at) const { return scales[at.column]; }
  GENAI_DEVICE void use(uint32_t amax, Place at) const {
    scales[at.column] = bits_of(encoder.factor(amax));
  }

  Encoder encoder;
  uint32_t* scales;
};

template <int kVector, Dtype kType>
struct Encode : PointwiseOp {
  using Raw = Elements<kVector, kType>;

  GENAI_DEVICE void begin() {
    if (p.granularity != Granularity::tensor) return;
    scale = tensor_scale(p, encoder, amaxes), reciprocal = 1 / scale;
  }

  GENAI_DEVICE Raw load(Place at) const {
    return Raw::load(p.x.row(at.row) + at.column * size_of(kType));
  }

  GENAI_DEVICE void use(const Raw& raw, Place at) const {
    float values[kVector];
    widen<kType>(raw, values);
    Packed<kVector, 1> codes{};
    if (p.granularity == Granularity::tensor) {
      codes = encoder.codes(values, raise_amax(0, values), scale, reciprocal, at);
    } else {
      const float* const scales = reinterpret_cast<const float*>(p.scale.data) + at.column;
#pragma unroll
      for (int i = 0; i < kVector; ++i) codes.set(i, encoder.code<false>(values[i], scales[i], at));
    }
    codes.store(p.q.row(at.row) + at.column);
  }

  QuantizeProblem p;
  Encoder encoder;
  Amaxes amaxes;
  float scale, reciprocal;
};

// Enough to fill a GPU, and few enough for what each of them adds at the end.
inline constexpr int64_t kScanBlocks = 2048;

template <class Shape>
using OneAtATime = LaunchShape<Shape::kWaves, 1, 1, Shape::kWavesPerEu>;

template <class Shape, Dtype kType>
void quantize_columns(const Queue& queue, const QuantizeProblem& p, const Encoder& encoder) {
  if (p.columns == 0) return;
  queue.clear(p.scale.data, p.columns * sizeof(float));
  const int64_t across = p.columns / Shape::kVector;
  const int64_t height = std::max<int64_t>(p.rows * across / (kScanBlocks * Shape::kThreads), 32);
  launch(queue, "largest magnitudes", scan_columns<Shape, kType>,
         {ceil_div(ceil_div(p.rows, height) * across, Shape::kThreads)}, Shape::kThreads, p,
         Walk<Shape::kVector>(p.columns, Shape::kThreads), height);
  launch_pointwise<OneAtATime<Shape>>(
      queue, AmaxesToScales{{}, encoder, reinterpret_cast<uint32_t*>(p.scale.data)}, 1, p.columns);
  launch_pointwise<Shape>(queue, Encode<Shape::kVector, kType>{{}, p, encoder, {}, 0, 0}, p.rows,
                          p.columns);
}

template <class Shape, Dtype kType>
void quantize_tensor(const Queue& queue, const QuantizeProblem& p, const Encoder& encoder) {
  Amaxes amaxes;
  if (p.by_tensor.finds_scale) {
    amaxes.count = std::min(batches_of<Shape>(p.rows, p.columns), kScanBlocks);
    amaxes.data = queue.allocate_array<uint32_t>(amaxes.count);
    launch_pointwise<Shape>(
        queue, ScanTensor<Shape::kVector, kType>{{}, p, queue.clamp_flag(), amaxes.data, 0}, p.rows,
        p.columns, kScanBlocks);
  }
  if (p.by_tensor.encodes && p.rows * p.columns > 0) {
    launch_pointwise<Shape>(queue, Encode<Shape::kVector, kType>{{}, p, encoder, amaxes, 0, 0},
                            p.rows, p.columns, amaxes.count ? kScanBlocks : INT64_MAX);
  } else {
    launch_pointwise<OneAtATime<Shape>>(queue, StoreTensorScale{{}, p, encoder, amaxes}, 1, 1);
  }
}

template <class Shape>
void launch_whole(const Queue& queue, const QuantizeProblem& p, const Encoder& encoder) {
  with_float_dtype(p.x_dtype, [&]<Dtype kType>() {
    if (p.granularity == Granularity::column)
      return quantize_columns<Shape, kType>(queue, p, encoder);
    quantize_tensor<Shape, kType>(queue, p, encoder);
  });
}

}  // namespace genai_ops::gpu
