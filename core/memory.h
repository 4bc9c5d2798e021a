// What a caller with no framework needs a back end to do with its memory.
#pragma once

#include "core/arrays.h"

namespace genai_ops {

inline constexpr int kCopyDims = 4;

// Copies between two strided arrays that do not overlap. Floats may change type on the way.
struct CopyProblem {
  struct Array {
    uint8_t* data;
    Dtype dtype;
    int64_t stride_bytes[kCopyDims];
  };

  constexpr int64_t rows() const { return shape[0] * shape[1] * shape[2]; }
  constexpr int64_t columns() const { return shape[3]; }
  constexpr uint8_t* at(const Array& array, uint64_t row, int64_t column) const {
    const int64_t* const strides = array.stride_bytes;
    return array.data + row / shape[2] / shape[1] * strides[0] +
           row / shape[2] % shape[1] * strides[1] + row % shape[2] * strides[2] +
           column * strides[3];
  }

  int64_t shape[kCopyDims];
  Array from, to;
};

// Waits for the stream, and copies adjacent bytes from the device to the host.
struct DownloadProblem {
  const uint8_t* from;
  uint8_t* to;
  int64_t bytes;
};

}  // namespace genai_ops
