// The arithmetic on rows that are gathered or scattered.
#pragma once

#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

template <class Isa, Dtype kIn, Dtype kOut>
void multiply_row(const uint8_t* x, float factor, uint8_t* y, int64_t count) {
  map_runs<Isa::kLanes, size_of(kIn), size_of(kOut)>(
      x, y, count, [&](const uint8_t* from, uint8_t* to, int64_t) {
        store_floats<Isa, kOut>(to, load_floats<Isa, kIn>(from) * factor);
      });
}

template <class Isa, Dtype kType>
void add_row(const uint8_t* x, float factor, float* sums, int64_t count) {
  uint8_t* const bytes = reinterpret_cast<uint8_t*>(sums);
  map_runs<Isa::kLanes, size_of(kType), sizeof(float)>(
      x, bytes, count, [&](const uint8_t* from, uint8_t* to, int64_t at) {
        store(to, load<typename Isa::F32>(bytes + at * sizeof(float)) +
                      load_floats<Isa, kType>(from) * factor);
      });
}

}  // namespace
}  // namespace genai_ops::cpu
