// Quantization whose scales depend on every row. Each thread scans its share, the threads pool what
// they found, and each then encodes the same share.
#pragma once

#include "cpu_ops/quantize/encoder.h"

namespace genai_ops::cpu {

void quantize_tensor(const Encoder& encoder, const QuantizeProblem& problem, int threads);
void quantize_columns(const Encoder& encoder, const QuantizeProblem& problem, int threads);

}  // namespace genai_ops::cpu
