// The CPU's solver for each problem descriptor.
#pragma once

#include <vector>

#include "core/backend.h"
#include "cpu_ops/kernels.h"

namespace genai_ops::cpu {

void copy(const Kernels& kernels, const CopyProblem& problem, int threads);
void pack(const Kernels&, const PackProblem& problem, int threads);
void gemm(const Kernels& kernels, const GemmProblem& problem, const Launch& launch);
void mixed_gemm(const Kernels& kernels, const GemmProblem& problem, const Launch& launch);
// For groups that are spelled out already. Of the problem, only the types count.
void mixed_gemm(const Kernels& kernels, const GemmProblem& problem,
                const std::vector<MixedGroup>& groups, const Launch& launch);
void moe(const Kernels& kernels, const MoeProblem& problem, const Launch& launch);
void attention_inputs(const Kernels&, const AttentionInputsProblem& problem, const Launch& launch);
void block_output(const Kernels& kernels, const BlockOutputProblem& problem, const Launch& launch);
void microscale(const Kernels& kernels, const MicroscaleProblem& problem, int threads);
void quantize_int4(const Kernels& kernels, const Int4Problem& problem, int threads);
void quantize(const Kernels& kernels, const QuantizeProblem& problem, int threads);
void dequantize(const Kernels& kernels, const DequantizeProblem& problem, int threads);
void silu_mul(const Kernels& kernels, const SiluMulProblem& problem, int threads);
void tbe(const Kernels& kernels, const TbeProblem& problem, const Launch& launch);
void bucketize(const Kernels& kernels, const BucketizeProblem& problem, int threads);
void bucketized_permute(const Kernels&, const PermuteProblem& problem, const Launch& launch);
void top_k_sort(const Kernels& kernels, const TopKSortProblem& problem, int threads);
void gather(const Kernels& kernels, const GatherProblem& problem, int threads);
void scatter_add(const Kernels& kernels, const ScatterAddProblem& problem, int threads);

// How many rows ahead a lookup may be asked to prefetch.
inline constexpr const char* kTbeChoices = "prefetch4 prefetch8 prefetch16 prefetch32 prefetch64";

}  // namespace genai_ops::cpu
