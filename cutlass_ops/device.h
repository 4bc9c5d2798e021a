// What the back end asks of CUDA's runtime and driver.
#pragma once

#include "cutlass_ops/hopper/instance.h"

namespace genai_ops::cutlass_ops {

// As in sm_90.
int32_t capability_of(int32_t device);

// Whether the portable kernels have code for Ada, with its FP8 instruction.
bool has_adas_fp8();

// The matrix and its stride are aligned to 16 bytes. Loads past its edges give zeros.
TensorMap tensor_map(const Matrix& matrix, int64_t rows, int64_t bytes, Box box);

}  // namespace genai_ops::cutlass_ops
