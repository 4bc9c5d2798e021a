// What an instruction set supplies: stateless micro-kernels and rows of block sizes.
#pragma once

#include "cpu_ops/bucketize/kernels.h"
#include "cpu_ops/gemm/kernels.h"
#include "cpu_ops/mixed/kernels.h"
#include "cpu_ops/quantize/kernels.h"
#include "cpu_ops/tbe/kernels.h"

namespace genai_ops::cpu {

struct Kernels {
  const GemmKernels& floats;    // For FP8 and bf16 operands.
  const GemmKernels& integers;  // For int8 operands.
  struct {
    const MixedKernels &floats, &integers;  // By what X is multiplied as.
  } mixed;
  const QuantizeKernels& quantize;
  const TbeKernels& tbe;
  const BucketizeKernels& bucketize;
  const GemmKernels& one_row_floats = floats;  // Where no group has more than one row of x.
  const GemmKernels& fp16 = floats;            // For fp16 operands, which need words of fp32.

  const GemmKernels& for_bytes(Dtype element) const {
    return element == Dtype::i8 ? integers : floats;
  }
};

}  // namespace genai_ops::cpu
