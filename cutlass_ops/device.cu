#include "cutlass_ops/device.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "gpu_ops/runtime.h"

namespace genai_ops::cutlass_ops {

int32_t capability_of(int32_t device) {
  int major, minor;
  gpu::check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  gpu::check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return 10 * major + minor;
}

bool has_adas_fp8() {
  return std::ranges::count(std::initializer_list<int>{__CUDA_ARCH_LIST__}, 890) &&
         CUDART_VERSION >= 12040;
}

TensorMap tensor_map(const Matrix& matrix, int64_t rows, int64_t bytes, Box box) {
  // Linking the driver would keep the library from loading where there is none.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  static const int driver = [] {
    int version;
    return gpu::check(cudaDriverGetVersion(&version)), version;
  }();
  if (!encode) throw std::runtime_error("the CUDA driver is too old to describe a matrix to TMA");

  const cuuint64_t sizes[] = {cuuint64_t(bytes), cuuint64_t(rows)}, stride = matrix.row_bytes;
  const cuuint32_t sides[] = {cuuint32_t(box.bytes), cuuint32_t(box.rows)}, steps[] = {1, 1};
  const CUtensorMapSwizzle swizzle = box.bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box.bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap encoded;
  const CUresult status =
      encode(&encoded, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, matrix.data, sizes, &stride, sides, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("the CUDA driver refuses to describe " + std::to_string(rows) +
                             " rows of " + std::to_string(bytes) + " bytes to TMA, with error " +
                             std::to_string(status));
  }
  TensorMap map;
  std::memcpy(&map, &encoded, sizeof(map));
  // Drivers up to 13.1 set a bit that is wrong for a small matrix. CUTLASS clears it too.
  if (driver <= 13010 && (rows - 1) * matrix.row_bytes + bytes < 128 << 10) {
    map.words[1] &= ~(uint64_t{1} << 21);
  }
  return map;
}

}  // namespace genai_ops::cutlass_ops
