// Stands in for CUDA's driver. The back end finds it with dlopen and dlsym, and the linker sends
// those calls here.
#include <cuda.h>

#include <cstring>
#include <string_view>

#include "gpu_sim/launches.h"
#include "gpu_sim/ptx/tensor_map.h"

using genai_ops::sim::current_device;
using genai_ops::sim::ptx::TensorMap;

extern "C" {

// A context is its device's number, and one more.
CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = reinterpret_cast<CUcontext>(intptr_t{current_device} + 1), CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return current_device = reinterpret_cast<intptr_t>(context) - 1, CUDA_SUCCESS;
}

// It also refuses what has no model.
CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  TensorMap map{};
  map.mark = TensorMap::kMark, map.rank = rank, map.address = reinterpret_cast<uint64_t>(address);
  map.element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8      ? 1
                      : type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 ? 2
                                                                 : 0;
  map.swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle;
  bool holds = rank >= 1 && rank <= TensorMap::kMostRanks && map.element_bytes && !interleave &&
               !fill && reinterpret_cast<uintptr_t>(encoded) % 64 == 0 &&
               (!map.swizzle_bytes || map.swizzle_bytes == box[0] * map.element_bytes);
  for (cuuint32_t i = 0; i < rank && holds; ++i) {
    map.sizes[i] = sizes[i], map.box[i] = box[i];
    if (i > 0) map.strides[i - 1] = strides[i - 1];
    holds = steps[i] == 1 && map.sizes[i] == sizes[i];
  }
  if (!holds || !map.is_valid()) return CUDA_ERROR_INVALID_VALUE;
  *encoded = {};
  return std::memcpy(encoded, &map, sizeof(map)), CUDA_SUCCESS;
}

void* __wrap_dlopen(const char* name, int) { return const_cast<char*>(name); }

void* __wrap_dlsym(void*, const char* symbol) {
  const std::string_view name = symbol;
  if (name == "cuCtxGetCurrent") return reinterpret_cast<void*>(cuCtxGetCurrent);
  if (name == "cuCtxSetCurrent") return reinterpret_cast<void*>(cuCtxSetCurrent);
  if (name == "cuTensorMapEncodeTiled") return reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  return nullptr;
}

}  // extern "C"
