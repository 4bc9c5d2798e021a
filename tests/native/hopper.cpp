// What the CUTLASS back end asks of NVIDIA's driver, for the simulator.
#include <cuda.h>

#include <stdexcept>

#include "cutlass_ops/device.h"

// Device 0 is an H100, device 1 an A100, and device 2 a B200.
genai_ops::cutlass_ops::Device genai_ops::cutlass_ops::device_numbered(int32_t number) {
  constexpr Device kDevices[] = {{9, 0, 132}, {8, 0, 108}, {10, 0, 148}};
  return kDevices[number];
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

// Holds a descriptor to the requirements that cuda.h lists for it.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  const int element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 2;
  bool holds = address && reinterpret_cast<uintptr_t>(address) % 16 == 0 && rank <= 5 &&
               box[0] * element_bytes % 16 == 0;
  for (cuuint32_t i = 0; i < rank; ++i) {
    holds &= sizes[i] > 0 && sizes[i] <= 1ull << 32 && box[i] > 0 && box[i] <= 256;
    holds &= i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40);
  }
  if (!holds) throw std::logic_error("the driver would refuse a TMA descriptor");
  return CUDA_SUCCESS;
}
