// The blockwise op's scale blocks are not template parameters, as before July 2024.
#include "ck_ops/probes/tile.h"
// This one needs the above.
#include "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3_ab_scale.hpp"

using Op = device::DeviceGemmMultiD_ABScale_Xdl_CShuffle_V3<Row, Column, None, Row, ck::f8_t, float,
                                                            ck::f8_t, float, None, PROBE_TILE>;
