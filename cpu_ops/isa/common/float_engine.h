// An engine says what a word holds and how words multiply. This one uses fp32 and FMA.
#pragma once

#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

template <class Primitives>
struct FloatEngine {
  using Isa = Primitives;
  using F32 = typename Isa::F32;
  using Words = F32;  // A vector of operands or of sums.
  static constexpr int kElementsPerWord = 1;
  static constexpr bool kInteger = false;

  template <Dtype kType>
  struct Widener {
    static constexpr float kUnit = kFloatUnit<kType>;
    static constexpr int kVectors = 2;  // Of words, from each call.

    GENAI_INLINE void operator()(const uint8_t* from, F32* pair) const {
      load_float_pair<Isa, kType>(from, pair);
    }
  };

  GENAI_INLINE static F32 multiply_add(F32 x, F32 w, F32 sum) { return Isa::fma(x, w, sum); }
};

}  // namespace
}  // namespace genai_ops::cpu
