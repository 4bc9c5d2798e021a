// What every family shares.
#pragma once

#include <stdexcept>

#include "ck_ops/ck_compat.h"
#include "ck_ops/families/layout.h"

namespace genai_ops::ck_ops {

struct Epilogue : Finish {
  template <class Sum>
  __device__ void operator()(compat::Bf16& y, Sum sum, float x_scale, float w_scale,
                             float bias) const {
#pragma clang fp contract(off)  // Every back end rounds after each step.
    const float value = float(sum) * factor * (x_scaled ? x_scale : 1) * (w_scaled ? w_scale : 1) +
                        (biased ? bias : -0.0f);
    const uint16_t nearest_bf16 = ck::type_convert<compat::Bf16>(value);
    const uint16_t nearest_f16 = __builtin_bit_cast(uint16_t, _Float16(value));
    const uint16_t half = __builtin_bit_cast(uint32_t, value) >> (output == Output::f32_high) * 16;
    y = output == Output::bf16 ? nearest_bf16 : output == Output::f16 ? nearest_f16 : half;
  }

  // Block scales are applied in the main loop.
  __device__ void operator()(compat::Bf16& y, float sum, float bias) const {
    (*this)(y, sum, 1.0f, 1.0f, bias);
  }
};

// An invoker may skip a problem that it cannot run without a word, so CK checks each one first.
template <class Op, class Argument>
void require_support(const Argument& argument) {
  if (!Op::IsSupportedArgument(argument)) {
    throw std::logic_error("CK refuses the problem, which is a fault in ck_ops/select.cpp");
  }
}

template <class Op, class Argument>
void invoke(const Argument& argument, const Work& work) {
  Op::MakeInvoker().Run(argument, StreamConfig{static_cast<hipStream_t>(work.stream)});
}

}  // namespace genai_ops::ck_ops
