// A table with an entry for each type that kernels compute with.
#pragma once

#include "core/dtype.h"

namespace genai_ops::cpu {

template <class T>
struct ByDtype {
  T entries[static_cast<int>(Dtype::i8) + 1];

  constexpr T& operator[](Dtype dtype) { return entries[static_cast<int>(dtype)]; }
  constexpr const T& operator[](Dtype dtype) const { return entries[static_cast<int>(dtype)]; }
};

}  // namespace genai_ops::cpu
