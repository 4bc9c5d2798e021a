// The quantize and pointwise ops of every GPU back end.
#pragma once

#include "gpu_ops/queue.h"

namespace genai_ops::gpu {

void quantize(const Queue& queue, const QuantizeProblem& problem);
// Scales each amax to `largest`, and not to the format's own largest value.
void quantize_to(const Queue& queue, const QuantizeProblem& problem, float largest);
void dequantize(const Queue& queue, const DequantizeProblem& problem);
void silu_mul(const Queue& queue, const SiluMulProblem& problem);

}  // namespace genai_ops::gpu
