// The architecture that this library is built for. The build defines the three macros.
#pragma once

#include "core/dtype.h"

namespace genai_ops::gpu {

inline constexpr const char* kArchitecture = GENAI_OPS_ARCHITECTURE;
inline constexpr int kWave = GENAI_OPS_WAVE;
inline constexpr Dtype kOwnFp8 = Dtype::GENAI_OPS_FP8;

}  // namespace genai_ops::gpu
