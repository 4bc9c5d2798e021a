#pragma once

#include "core/dtype.h"

namespace genai_ops::cpu {

// Calls body.template operator()<T>() with the unsigned type of int32 or int64.
template <class Body>
void with_unsigned_type(Dtype dtype, const Body& body) {
  dtype == Dtype::i32 ? body.template operator()<uint32_t>() : body.template operator()<uint64_t>();
}

}  // namespace genai_ops::cpu
