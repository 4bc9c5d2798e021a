#pragma once

#include "core/arrays.h"

namespace genai_ops::cpu {

// Calls body.template operator()<Length, Index>() with the unsigned types of two of int32 and
// int64.
template <class Body>
void with_unsigned_types(Dtype lengths, Dtype indices, const Body& body) {
  const auto with = [&]<class Length>() {
    indices == Dtype::i32 ? body.template operator()<Length, uint32_t>()
                          : body.template operator()<Length, uint64_t>();
  };
  lengths == Dtype::i32 ? with.template operator()<uint32_t>()
                        : with.template operator()<uint64_t>();
}

}  // namespace genai_ops::cpu
