// Instantiates every micro-kernel for one engine and one row of block sizes.
#pragma once

#include "cpu_ops/isa/common/gemm_kernels.h"
#include "cpu_ops/isa/common/quantize_kernels.h"
#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {
namespace {

template <class Visit>
constexpr void for_each_fp8(Visit visit) {
  visit.template operator()<Dtype::e4m3fn>();
  visit.template operator()<Dtype::e4m3fnuz>();
  visit.template operator()<Dtype::e5m2>();
  visit.template operator()<Dtype::e5m2fnuz>();
}

template <class Engine, Dtype kType, int kRows>
constexpr void add_operand(Kernels& kernels) {
  kernels.dot[kRows - 1][kType] = dot<Engine, kType, kRows>;
  if constexpr (kRows > 1) {
    add_operand<Engine, kType, kRows - 1>(kernels);
  } else {
    kernels.unit[kType] = Engine::template Widener<kType>::kUnit;
    kernels.widen[kType] = widen<Engine, kType>;
  }
}

template <class Isa, Dtype kType>
constexpr void add_float(Kernels& kernels) {
  kernels.finish[kType] = finish<Isa, kType>;
  kernels.to_float[kType] = to_float<Isa, kType>;
  kernels.amax[kType] = amax<Isa, kType>;
  for_each_fp8([&]<Dtype kFp8>() {
    kernels.encode[kType][kFp8] = encode<Isa, kType, kFp8, false>;
    kernels.encode_stochastic[kType][kFp8] = encode<Isa, kType, kFp8, true>;
  });
}

// Everything but the tile kernels.
template <class Engine, Blocking kBlocking>
constexpr Kernels kernels_without_tiles() {
  using Isa = typename Engine::Isa;
  static_assert(kBlocking.lanes == Isa::kLanes);
  static_assert(kBlocking.elements_per_word == Engine::kElementsPerWord);
  static_assert(kBlocking.dot_rows <= kMaxDotRows);
  static_assert(kBlocking.strip_words % kStep == 0);
  Kernels kernels{};
  kernels.blocking = kBlocking;
  kernels.transpose = transpose<Isa>;
  for_each_fp8([&]<Dtype kFp8>() {
    add_operand<Engine, kFp8, kBlocking.dot_rows>(kernels);
    kernels.dequantize[kFp8] = dequantize<Isa, kFp8>;
  });
  add_operand<Engine, Dtype::bf16, kBlocking.dot_rows>(kernels);
  add_float<Isa, Dtype::bf16>(kernels);
  add_float<Isa, Dtype::f16>(kernels);
  add_float<Isa, Dtype::f32>(kernels);
  return kernels;
}

template <class Engine, Blocking kBlocking>
constexpr Kernels make_kernels() {
  Kernels kernels = kernels_without_tiles<Engine, kBlocking>();
  kernels.tile[0] = tile<Engine, kBlocking, 1>;
  kernels.tile[1] = tile<Engine, kBlocking, 2>;
  return kernels;
}

}  // namespace
}  // namespace genai_ops::cpu
