// Instantiates every quantize and pointwise micro-kernel for one instruction set.
#pragma once

#include "cpu_ops/isa/common/activation_kernel.h"
#include "cpu_ops/isa/common/decoder_kernels.h"
#include "cpu_ops/isa/common/microscale_kernel.h"
#include "cpu_ops/isa/common/quantize_kernels.h"
#include "cpu_ops/isa/common/row_kernels.h"
#include "cpu_ops/isa/common/silu_kernel.h"

namespace genai_ops::cpu {
namespace {

template <class Isa>
constexpr QuantizeKernels quantize_kernels() {
  static_assert(kWidestVector % Isa::kLanes == 0);
  QuantizeKernels kernels{};
  for_each_fp8([&]<Dtype kFp8>() { kernels.dequantize[kFp8] = dequantize<Isa, kFp8>; });
  kernels.activate = activate<Isa>;
  for_each_float([&]<Dtype kType>() {
    kernels.raise_amaxes[kType] = raise_amaxes<Isa, kType>;
    kernels.microscale[kType] = microscale_row_of<Isa, kType>;
    kernels.silu_mul[kType] = silu_mul<Isa, kType, kType>;
    kernels.silu_mul_to_f32[kType] = silu_mul<Isa, kType, Dtype::f32>;
    for_each_float(
        [&]<Dtype kOut>() { kernels.multiply_row[kType][kOut] = multiply_row<Isa, kType, kOut>; });
    kernels.add_row[kType] = add_row<Isa, kType>;
    using Decoder = DecoderKernels<Isa, kType>;
    kernels.rms_norm[kType] = Decoder::rms_norm, kernels.rotate[kType] = Decoder::rotate;
    kernels.add[kType] = Decoder::add, kernels.gate[kType] = Decoder::gate;
    kernels.encode[kType][Dtype::i8] = encode<Isa, kType, Dtype::i8, false>;
    for_each_fp8([&]<Dtype kFp8>() {
      kernels.encode[kType][kFp8] = encode<Isa, kType, kFp8, false>;
      kernels.encode_stochastic[kType][kFp8] = encode<Isa, kType, kFp8, true>;
    });
  });
  return kernels;
}

}  // namespace
}  // namespace genai_ops::cpu
