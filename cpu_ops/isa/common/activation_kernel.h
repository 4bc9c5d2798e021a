// The activation of one row of an expert.
#pragma once

#include "core/activation.h"
#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

template <class Isa>
void activate(const Activation& given, const uint8_t* gate, const uint8_t* up, uint8_t* y,
              int64_t count) {
  using Math = Activated<typename Isa::F32, typename Isa::U32>;
  constexpr Dtype kType = Dtype::bf16;
  const Activation activation = given;  // A copy, which the stores cannot alias.
  map_runs<Isa::kLanes, 2, 2>(gate, y, count, [&](const uint8_t* from, uint8_t* to, int64_t at) {
    const auto x = load_floats<Isa, kType>(from);
    store_floats<Isa, kType>(to,
                             up ? Math::gated(activation, x, load_floats<Isa, kType>(up + 2 * at))
                                : Math::gate(activation, x));
  });
}

}  // namespace
}  // namespace genai_ops::cpu
