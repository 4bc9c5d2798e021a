// A gridwise GEMM's size of LDS takes `get_device_arch()`.
#include <hip/hip_runtime.h>

#include "ck/ck.hpp"
#include "ck/utility/common_header.hpp"

__device__ void probe() { ck::get_device_arch(); }
