// The bucketize ops of every GPU back end.
#pragma once

#include "gpu_ops/queue.h"

namespace genai_ops::gpu {

void bucketize(const Queue& queue, const BucketizeProblem& problem);
void bucketized_permute(const Queue& queue, const PermuteProblem& problem);

}  // namespace genai_ops::gpu
