// Adds up the slices of a split K, always in their order, and writes the results.
#pragma once

#include "ck_ops/work.h"
#include "gpu_ops/queue.h"

namespace genai_ops::ck_ops {

void reduce_slices(const gpu::Queue& queue, const Work& work);

}  // namespace genai_ops::ck_ops
