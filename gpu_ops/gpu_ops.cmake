# Sets `kernels` and `host` to the sources of gpu_ops/, with one table of launch shapes.
function(gpu_ops_sources kernels host shapes)
  run_tool(generated generate shapes ${shapes} ${PROJECT_BINARY_DIR}/generated/${shapes})
  list(POP_BACK generated table)
  if(shapes STREQUAL wave32)
    list(APPEND generated gpu_ops/gemm/portable.cu)
  endif()
  set(${kernels} ${generated} gpu_ops/queue.cu gpu_ops/clamp_flag.cu gpu_ops/gemm/copies.cu
    gpu_ops/tbe/tbe.cu gpu_ops/bucketize/bucketize.cu PARENT_SCOPE)
  set(${host} ${table} gpu_ops/quantize/ops.cpp gpu_ops/gemm/parts.cpp
    gpu_ops/gemm/staging.cpp PARENT_SCOPE)
endfunction()
