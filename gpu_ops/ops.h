// The solvers that every GPU back end shares.
#pragma once

#include "gpu_ops/queue.h"

namespace genai_ops::gpu {

void quantize(const Queue& queue, const QuantizeProblem& problem);
void microscale(const Queue& queue, const MicroscaleProblem& problem);
void dequantize(const Queue& queue, const DequantizeProblem& problem);
void silu_mul(const Queue& queue, const SiluMulProblem& problem);
void bucketize(const Queue& queue, const BucketizeProblem& problem);
void bucketized_permute(const Queue& queue, const PermuteProblem& problem);
void top_k_sort(const Queue& queue, const TopKSortProblem& problem);
void gather(const Queue& queue, const GatherProblem& problem);
void scatter_add(const Queue& queue, const ScatterAddProblem& problem);

}  // namespace genai_ops::gpu
