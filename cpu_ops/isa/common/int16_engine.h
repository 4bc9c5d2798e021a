// The engine that multiplies int8 as pairs of int16, which unlike vpmaddubsw cannot saturate.
#pragma once

#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

template <class Primitives>
struct Int16Engine {
  using Isa = Primitives;
  using F32 = typename Isa::F32;
  using U32 = typename Isa::U32;
  static constexpr int kElementsPerWord = 2;
  static constexpr bool kInteger = true;
  static constexpr int kWeightOffset = 0;

  template <Dtype>
  struct Widener {
    static constexpr float kUnit = 1;
    static constexpr int kVectors = 1;

    GENAI_INLINE void operator()(const uint8_t* from, F32* words) const {
      words[0] = F32(Isa::load_i8(from));
    }
  };
  using InputWidener = Widener<Dtype::i8>;

  GENAI_INLINE static F32 multiply_add(F32 x, F32 w, F32 sum) {
    return F32(U32(sum) + Isa::multiply_pairs(U32(x), U32(w)));
  }
};

}  // namespace
}  // namespace genai_ops::cpu
