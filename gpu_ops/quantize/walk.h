// How threads walk a matrix: as one run of vectors, row after row, with no division after the
// first.
#pragma once

#include "gpu_ops/platform.h"

namespace genai_ops::gpu {

template <int kWaveCount, int kVectorSize, int kLoadCount, int kFewestWaves>
struct LaunchShape {
  static constexpr int kWaves = kWaveCount, kThreads = kWaves * kWave, kVector = kVectorSize;
  static constexpr int kLoads = kLoadCount;  // That a thread has in flight.
  static constexpr int kWavesPerEu = kFewestWaves;
};

struct Place {
  int64_t row, column;
};

template <int kVector>
struct Walk {
  // Rows of `columns`, at least one, which `threads` walk side by side.
  Walk(int64_t columns, int threads)
      : width(columns),
        step{threads / (columns / kVector), threads % (columns / kVector) * kVector} {}

  GENAI_DEVICE Place at(uint64_t vector) const {
    const uint64_t in_row = uint64_t(width) / kVector, row = vector / in_row;
    return {int64_t(row), int64_t(vector - row * in_row) * kVector};
  }

  GENAI_DEVICE void advance(Place& place) const {
    place.row += step.row, place.column += step.column;
    if (place.column >= width) ++place.row, place.column -= width;
  }

  int64_t width;
  Place step;
};

// Calls body.template operator()<dtype>() for bf16, fp16 or fp32.
template <class Body>
void with_float_dtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::bf16) return body.template operator()<Dtype::bf16>();
  if (dtype == Dtype::f16) return body.template operator()<Dtype::f16>();
  body.template operator()<Dtype::f32>();
}

}  // namespace genai_ops::gpu
