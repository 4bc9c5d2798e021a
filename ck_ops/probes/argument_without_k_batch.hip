// `MakeArgument` takes no `KBatch`, as before August 2024.
#include "ck_ops/probes/tile.h"
// This one needs the above.
#include "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3.hpp"

using Op = device::DeviceGemmMultiD_Xdl_CShuffle_V3<Row, Column, None, Row, ck::f8_t, ck::f8_t,
                                                    None, PROBE_TILE>;
using Argument = decltype(Op::MakeArgument(nullptr, nullptr, {}, nullptr, 1, 1, 1, 1, 1, {}, 1,
                                           Same{}, Same{}, Same{}));
