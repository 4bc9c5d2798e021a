// Packs and unpacks a layer's weight, on its back end.
#pragma once

#include "core/call.h"

namespace genai_ops {

// Throws an Error on an unknown name.
const WeightLayout& layout_named(std::string_view name);

// Of the buffer that holds a weight of n by k.
Shape packed_shape(const WeightLayout& layout, Dtype dtype, int64_t n, int64_t k);
constexpr Dtype packed_dtype(const WeightLayout& layout, Dtype dtype) {
  return layout.halved ? Dtype::e4m3fnuz : dtype;
}

// Reads a buffer of one of the `allowed` types, and checks that it holds a weight of n by k.
Tensor packed_weight(Call& call, Handle weight, Dtypes allowed, const WeightLayout& layout,
                     int64_t n, int64_t k);

// Whether the back end multiplies such codes only once they are unpacked.
bool is_for_another_backend(Call& call, const WeightLayout& layout, Dtype element, int64_t k);

Tensor pack(Call& call, Tensor plain, const WeightLayout& layout);
Tensor unpack(Call& call, Tensor packed, const WeightLayout& layout, int64_t n, int64_t k);

}  // namespace genai_ops
