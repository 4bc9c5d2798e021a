# Sets `kernels` and `host` to the sources of gpu_ops/, for an architecture.
function(gpu_ops_sources kernels host architecture)
  run_tool(generated generate shapes ${architecture} ${PROJECT_BINARY_DIR}/generated/${architecture})
  list(POP_BACK generated table)
  set(${kernels} ${generated} gpu_ops/queue.cu gpu_ops/clamp_flag.cu gpu_ops/gemm/copies.cu
    gpu_ops/tbe/tbe.cu gpu_ops/bucketize/bucketize.cu gpu_ops/quantize/microscale.cu
    gpu_ops/mixed/mixed_skinny.cu gpu_ops/mixed/widen.cu gpu_ops/routing/top_k_sort.cu
    gpu_ops/routing/gather.cu gpu_ops/routing/scatter_add.cu gpu_ops/moe/moe_gemm.cu
    gpu_ops/moe/moe_rows.cu gpu_ops/quantize/int4.cu gpu_ops/memory.cu PARENT_SCOPE)
  set(${host} ${table} gpu_ops/quantize/ops.cpp gpu_ops/gemm/parts.cpp
    gpu_ops/gemm/staging.cpp gpu_ops/mixed/lowering.cpp gpu_ops/moe/moe.cpp PARENT_SCOPE)
endfunction()

# Sets `result` to the compiler flags of an architecture's row, with the macros of target.h.
function(target_flags result architecture name)
  foreach(key wave fp8 flags)
    string(JSON ${key} GET "${ARCHITECTURES}" ${architecture} ${key})
  endforeach()
  string(REGEX MATCHALL "-[^\"]+" flags "${flags}")
  set(${result} "-DGENAI_OPS_ARCHITECTURE=\"${name}\"" -DGENAI_OPS_WAVE=${wave} -DGENAI_OPS_FP8=${fp8}
    ${flags} PARENT_SCOPE)
endfunction()
