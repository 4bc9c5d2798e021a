// The solvers that every GPU back end shares.
#pragma once

#include "gpu_ops/queue.h"

namespace genai_ops::gpu {

void copy(const Queue& queue, const CopyProblem& problem);
void download(const Queue& queue, const DownloadProblem& problem);
void quantize(const Queue& queue, const QuantizeProblem& problem);
void microscale(const Queue& queue, const MicroscaleProblem& problem);
void quantize_int4(const Queue& queue, const Int4Problem& problem);
void dequantize(const Queue& queue, const DequantizeProblem& problem);
void silu_mul(const Queue& queue, const SiluMulProblem& problem);
void bucketize(const Queue& queue, const BucketizeProblem& problem);
void bucketized_permute(const Queue& queue, const PermuteProblem& problem);
void top_k_sort(const Queue& queue, const TopKSortProblem& problem);
void gather(const Queue& queue, const GatherProblem& problem);
void scatter_add(const Queue& queue, const ScatterAddProblem& problem);

}  // namespace genai_ops::gpu
