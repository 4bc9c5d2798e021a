// Instantiates every GEMM micro-kernel for one engine and one row of block sizes.
#pragma once

#include "cpu_ops/isa/common/dot_kernel.h"
#include "cpu_ops/isa/common/tile_kernel.h"

namespace genai_ops::cpu {
namespace {

// The same block sizes, for an engine with other words.
constexpr Blocking with_elements_per_word(Blocking blocking, int elements) {
  blocking.elements_per_word = elements;
  return blocking;
}

constexpr GemmKernels for_zen(GemmKernels kernels) {
  kernels.blocking.leads = kZenLeads;
  return kernels;
}

template <class Engine, Dtype kType, int kRows>
constexpr void add_operand(GemmKernels& kernels) {
  kernels.dot[kRows - 1][kType] = dot<Engine, kType, kRows>;
  if constexpr (kRows > 1) {
    add_operand<Engine, kType, kRows - 1>(kernels);
  } else {
    kernels.unit[kType] = Engine::template Widener<kType>::kUnit;
    kernels.widen_x[kType] = kernels.widen_w[kType] = widen<Engine, kType>;
  }
}

template <class Engine, Blocking kBlocking>
constexpr GemmKernels gemm_kernels_without_tiles() {
  using Isa = typename Engine::Isa;
  static_assert(kBlocking.lanes == Isa::kLanes);
  static_assert(kBlocking.elements_per_word == Engine::kElementsPerWord);
  static_assert(kBlocking.dot_rows <= kMaxDotRows);
  static_assert(kBlocking.strip_words % kStep == 0);
  GemmKernels kernels{};
  kernels.blocking = kBlocking;
  kernels.transpose = transpose<Isa>;
  if constexpr (Engine::kInteger) {
    add_operand<Engine, Dtype::i8, kBlocking.dot_rows>(kernels);
    kernels.widen_x[Dtype::i8] = widen<Engine, Dtype::i8, typename Engine::InputWidener>;
    kernels.w_offset = Engine::kWeightOffset;
  } else {
    for_each_fp8([&]<Dtype kFp8>() { add_operand<Engine, kFp8, kBlocking.dot_rows>(kernels); });
    add_operand<Engine, Dtype::bf16, kBlocking.dot_rows>(kernels);
    if constexpr (Engine::kElementsPerWord == 1) {  // bf16 words cannot hold an fp16.
      add_operand<Engine, Dtype::f16, kBlocking.dot_rows>(kernels);
    }
  }
  for_each_float([&]<Dtype kType>() {
    kernels.epilogue[kType] = epilogue<Isa, kType, Engine::kInteger>;
    kernels.to_float[kType] = to_float<Isa, kType>;
  });
  return kernels;
}

template <class Engine, Blocking kBlocking>
constexpr GemmKernels gemm_kernels() {
  GemmKernels kernels = gemm_kernels_without_tiles<Engine, kBlocking>();
  kernels.tile[0] = tile<Engine, kBlocking, 1>;
  kernels.tile[1] = tile<Engine, kBlocking, 2>;
  return kernels;
}

}  // namespace
}  // namespace genai_ops::cpu
