// What the probes share: any tile will do to name a device op.
#pragma once

#include <hip/hip_runtime.h>

#include <iostream>
#include <map>

#include "ck/ck.hpp"
#include "ck/tensor_operation/gpu/device/gemm_specialization.hpp"
#include "ck/tensor_operation/gpu/device/tensor_layout.hpp"
#include "ck/tensor_operation/gpu/element/element_wise_operation.hpp"

namespace device = ck::tensor_operation::device;
using Row = ck::tensor_layout::gemm::RowMajor;
using Column = ck::tensor_layout::gemm::ColumnMajor;
using Same = ck::tensor_operation::element_wise::PassThrough;
using None = ck::Tuple<>;

#define PROBE_COPY ck::Sequence<8, 8, 1>, ck::Sequence<1, 0, 2>, ck::Sequence<1, 0, 2>, 2, 16, 16, 0
// From the type of the result on.
#define PROBE_TILE                                                                              \
  ck::bhalf_t, float, float, Same, Same, Same, device::GemmSpecialization::Default, 64, 16, 16, \
      128, 16, 16, 16, 16, 1, 1, PROBE_COPY, PROBE_COPY, 1, 1, ck::Sequence<1, 16, 1, 4>,       \
      ck::Sequence<4>, ck::BlockGemmPipelineScheduler::Intrawave,                               \
      ck::BlockGemmPipelineVersion::v1, ck::f8_t
