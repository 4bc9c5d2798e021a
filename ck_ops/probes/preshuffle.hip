// There is an op for preshuffled weights.
#if !__has_include( \
    "ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3_b_preshuffle.hpp")
#error there is none
#endif
