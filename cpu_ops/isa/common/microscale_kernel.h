// Quantizes a row to MXFP4, MXFP8 or NVFP4. The compiler vectorises the core's loops.
#pragma once

#include "core/microscale.h"
#include "cpu_ops/isa/common/convert.h"

namespace genai_ops::cpu {
namespace {

template <class Isa, Dtype kInput, Dtype kElement>
[[gnu::flatten]] void microscale_blocks(const MicroscaleProblem& problem,
                                        const MicroscaleRow& row) {
  const MicroscaleProblem p = problem;  // A copy, which the stores cannot alias.
  const uint8_t* const x = p.x.row(row.index);
  uint8_t* const q = p.q.row(row.index);
  const auto read = [&](int64_t first, float* values) {
    for (int i = 0; i < kMixedBlockUnit; i += Isa::kLanes) {
      store(values + i, load_floats<Isa, kInput>(x + (first + i) * size_of(kInput)));
    }
  };
  const auto write = [&](int64_t first, const uint32_t* codes) {
    uint8_t bytes[kMixedBlockUnit];
    for (int i = 0; i < kMixedBlockUnit; i += Isa::kLanes) {
      Isa::store_u8(bytes + i, load<typename Isa::U32>(codes + i));
    }
    if constexpr (kElement == Dtype::e2m1) {
      const auto pairs = load<Vector<uint16_t, 8>>(bytes);
      store(q + first / 2, __builtin_convertvector(pairs | pairs >> 4, Vector<uint8_t, 8>));
    } else {
      std::memcpy(q + first, bytes, sizeof(bytes));
    }
  };
  // A block's codes wait long for its scale, so the scales of several are found first.
  constexpr int64_t kAtOnce = 32;
  for (int64_t first = 0, blocks = p.k / p.block; first < blocks; first += kAtOnce) {
    const int64_t count = min(kAtOnce, blocks - first);
    uint32_t scales[kAtOnce];
    for (int64_t i = 0; i < count; ++i) scales[i] = find_scale<kElement>(p, row, first + i, read);
    for (int64_t i = 0; i < count; ++i)
      encode_block<kElement>(p, row, first + i, scales[i], read, write);
  }
}

template <class Isa, Dtype kInput>
void microscale_row_of(const MicroscaleProblem& p, const MicroscaleRow& row) {
  p.element == Dtype::e2m1 ? microscale_blocks<Isa, kInput, Dtype::e2m1>(p, row)
                           : microscale_blocks<Isa, kInput, Dtype::e4m3fn>(p, row);
}

}  // namespace
}  // namespace genai_ops::cpu
