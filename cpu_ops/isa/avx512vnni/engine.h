// The engine whose words are four int8. It needs AVX-512 VNNI.
#pragma once

#include "core/dtype.h"
#include "cpu_ops/isa/avx512/primitives.h"

namespace genai_ops::cpu {
namespace {

// vpdpbusd multiplies unsigned bytes by signed ones. Adding 128 to the weights costs one operation,
// and what that adds to a sum depends on its row of x alone.
struct Int8Engine {
  using Isa = Avx512;
  using Words = Isa::U32;
  static constexpr int kElementsPerWord = 4;
  static constexpr bool kInteger = true;
  static constexpr int kWeightOffset = 128;

  template <uint32_t kFlipped>
  struct Flipper {
    static constexpr float kUnit = 1;
    static constexpr int kVectors = 1;

    GENAI_INLINE void operator()(const uint8_t* from, Words* words) const {
      words[0] = load<Words>(from) ^ kFlipped;
    }
  };
  template <Dtype>
  using Widener = Flipper<0x80808080>;
  using InputWidener = Flipper<0>;

  GENAI_INLINE static Words multiply_add(Words x, Words w, Words sum) {
    sum = Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
#ifdef __AVX512F__
    asm("" : "+v"(sum));  // Or GCC copies every sum between registers on each turn of a loop.
#endif
    return sum;
  }
};

}  // namespace
}  // namespace genai_ops::cpu
