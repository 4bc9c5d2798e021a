// What a mixture of experts does to one row between its GEMMs.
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
    store_floats<Isa, kType>(to, up ? Math::gated(activation, x, load_floats<Isa, kType>(up + 2 * at))
                                    : Math::gate(activation, x));
  });
}

template <class Isa, Dtype kIn, Dtype kOut>
void scale_row(const uint8_t* x, float factor, uint8_t* y, int64_t count) {
  map_runs<Isa::kLanes, size_of(kIn), size_of(kOut)>(
      x, y, count, [&](const uint8_t* from, uint8_t* to, int64_t) {
        store_floats<Isa, kOut>(to, load_floats<Isa, kIn>(from) * factor);
      });
}

template <class Isa>
void add_scaled_row(const uint8_t* x, float factor, float* sums, int64_t count) {
  for (int64_t at = 0; at < count; at += Isa::kLanes) {
    store(sums + at, load<typename Isa::F32>(sums + at) +
                         load_floats<Isa, Dtype::bf16>(x + 2 * at) * factor);
  }
}

}  // namespace
}  // namespace genai_ops::cpu
