// Whole kernels of CUTLASS's, as its users build them. They run on real GPUs, and share nothing
// with our loads and stores, so they check the simulator itself. Each gives Y = X * W^T in bf16.
#include <cuda.h>

#include <vector>

// clang-format off: these headers need this order.
#include "cutlass/cutlass.h"
#include "cute/tensor.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
#include "cutlass/gemm/device/gemm.h"
// clang-format on

using Bf16 = cutlass::bfloat16_t;
using Fp8 = cutlass::float_e4m3_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
namespace gemm = cutlass::gemm;

CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

#define EXPORTED extern "C" __attribute__((visibility("default")))

// Tensor maps that the kernel rewrites, multicast, WGMMA, stmatrix and TMA's stores. The rows of X
// are two groups, which share W.
EXPORTED const char* genai_ops_stock_hopper(const Fp8* x, const Fp8* w, Bf16* y, int m, int n,
                                            int k) {
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_128>;
  using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;
  using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor*, 8, Bf16,
      RowMajor*, 8, cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;
  using Mainloop = gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Fp8, RowMajor*, 16, Fp8, ColumnMajor*,
      16, float, Tile, Cluster, gemm::collective::StageCount<3>,
      gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8FastAccum>::CollectiveOp;
  using Sizes = cute::Shape<int, int, int>;
  using Kernel = gemm::kernel::GemmUniversal<gemm::GroupProblemShape<Sizes>, Mainloop, Epilogue>;
  using Launcher = gemm::device::GemmUniversalAdapter<Kernel>;

  const int first = m / 3;
  Sizes sizes[] = {{first, n, k}, {m - first, n, k}};
  const Fp8 *xs[] = {x, x + first * k}, *ws[] = {w, w};
  Bf16* ys[] = {y, y + first * n};
  Kernel::InternalStrideA inputs[] = {{k, {}, {}}, {k, {}, {}}};
  Kernel::InternalStrideD outputs[] = {{n, {}, {}}, {n, {}, {}}};
  Kernel::Arguments arguments{gemm::GemmUniversalMode::kGrouped,
                              {2, sizes, nullptr},
                              {xs, inputs, ws, inputs},
                              {{}, nullptr, nullptr, ys, outputs}};
  arguments.hw_info.sm_count = 4;
  struct alignas(128) Line {};
  std::vector<Line> workspace(Launcher::get_workspace_size(arguments) / sizeof(Line) + 1);
  const bool ran = Launcher{}.run(arguments, workspace.data()) == cutlass::Status::kSuccess;
  return ran ? nullptr : cudaGetErrorString(cudaErrorUnknown);
}

// cp.async, ldmatrix and mma.sync.
template <class Element, class Architecture, class Operator>
const char* with_mma_sync(const Element* x, const Element* w, Bf16* y, int m, int n, int k) {
  constexpr int kPerChunk = 16 / sizeof(Element);
  using Launcher = gemm::device::Gemm<
      Element, RowMajor, Element, ColumnMajor, Bf16, RowMajor, float,
      cutlass::arch::OpClassTensorOp, Architecture, gemm::GemmShape<64, 64, 4 * kPerChunk>,
      gemm::GemmShape<32, 32, 4 * kPerChunk>, gemm::GemmShape<16, 8, 2 * kPerChunk>,
      cutlass::epilogue::thread::LinearCombination<Bf16, 8, float, float>,
      gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3, kPerChunk, kPerChunk, false,
      Operator>;
  const bool ran =
      Launcher{}({{m, n, k}, {x, k}, {w, k}, {y, n}, {y, n}}) == cutlass::Status::kSuccess;
  return ran ? nullptr : cudaGetErrorString(cudaErrorUnknown);
}

EXPORTED const char* genai_ops_stock_ampere(const Bf16* x, const Bf16* w, Bf16* y, int m, int n,
                                            int k) {
  return with_mma_sync<Bf16, cutlass::arch::Sm80, cutlass::arch::OpMultiplyAdd>(x, w, y, m, n, k);
}

EXPORTED const char* genai_ops_stock_ada(const Fp8* x, const Fp8* w, Bf16* y, int m, int n, int k) {
  return with_mma_sync<Fp8, cutlass::arch::Sm89, cutlass::arch::OpMultiplyAddFastAccum>(x, w, y, m,
                                                                                        n, k);
}
