#pragma once

// Marks a function that GPU kernels call too. A constexpr function needs no mark.
#if defined(__HIP__) || defined(__CUDACC__)
#define GENAI_ANYWHERE __attribute__((host)) __attribute__((device))
#else
#define GENAI_ANYWHERE
#endif
