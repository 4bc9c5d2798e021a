// The CPU's solver for each problem descriptor.
#pragma once

#include "core/problems.h"
#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {

void gemm(const Kernels& kernels, const GemmProblem& problem, int threads);
void quantize(const Kernels& kernels, const QuantizeProblem& problem, int threads);
void dequantize(const Kernels& kernels, const DequantizeProblem& problem, int threads);
void silu_mul(const Kernels& kernels, const SiluMulProblem& problem, int threads);

}  // namespace genai_ops::cpu
