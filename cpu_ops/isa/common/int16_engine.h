// The engine that multiplies int8 as pairs of int16, which unlike vpmaddubsw cannot saturate.
#pragma once

#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

template <class Primitives>
struct Int16Engine {
  using Isa = Primitives;
  using Words = typename Isa::U32;
  static constexpr int kElementsPerWord = 2;
  static constexpr bool kInteger = true;
  static constexpr int kWeightOffset = 0;

  template <Dtype>
  struct Widener {
    static constexpr float kUnit = 1;
    static constexpr int kVectors = 1;

    GENAI_INLINE void operator()(const uint8_t* from, Words* words) const {
      words[0] = Words(Isa::load_i8(from));
    }
  };
  using InputWidener = Widener<Dtype::i8>;

  GENAI_INLINE static Words multiply_add(Words x, Words w, Words sum) {
    sum += Isa::multiply_pairs(x, w);
#ifdef __AVX2__
    asm("" : "+v"(sum));  // Or GCC multiplies everything first, and spills the products.
#endif
    return sum;
  }
};

}  // namespace
}  // namespace genai_ops::cpu
