// A tensor that no framework owns. The core's handles point to these.
#pragma once

#include "c_api/boundary.h"

namespace genai_ops::c_api {

struct View {
  static View contiguous(const char* name, Dtype dtype, uint8_t* data, Shape shape);
  // Checks the caller's description. Where no data is needed, `stand_in` replaces a null one.
  static View of(const genai_ops_tensor* given, const char* name, uint8_t* stand_in);

  Handle handle() const { return {const_cast<View*>(this)}; }
  size_t extent_bytes() const;

  const char* name;
  Dtype dtype;
  uint8_t* data;
  Shape shape, strides;
};

// Its genai_ops_dtype, or 0.
int32_t number_of(Dtype dtype);

// Refuses a shape that is too large to be in memory.
int64_t bytes_in(const char* name, const Shape& shape, Dtype dtype);

}  // namespace genai_ops::c_api
