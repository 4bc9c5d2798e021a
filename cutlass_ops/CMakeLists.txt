# One library for every NVIDIA GPU. Only sm_90a gets CUTLASS's kernels, and all get those of gpu_ops/.
set(codes ${GENAI_OPS_NVIDIA_ARCHITECTURES})
if(NOT codes MATCHES "^(sm_(8[0-9]|90a|1[0-9][0-9]);?)+$")
  message(FATAL_ERROR "GENAI_OPS_NVIDIA_ARCHITECTURES is '${codes}', but each must be sm_80 or "
    "later, and Hopper is sm_90a.")
endif()
set(tiles none)
if(sm_90a IN_LIST codes)
  set(tiles sm_90a)
endif()
# Ada's own code is worth its time only in the GEMM, for the FP8 instruction. The driver compiles
# the PTX for a GPU that is newer than any in the list.
set(general_codes ${codes})
if(sm_80 IN_LIST codes)
  list(REMOVE_ITEM general_codes sm_89)
  list(APPEND general_codes compute_80)
  if(sm_89 IN_LIST codes)
    list(APPEND codes compute_89)
  else()
    list(APPEND codes compute_80)
  endif()
endif()

set(includes -isystem ${CUTLASS_PATH}/include -I${CMAKE_CURRENT_BINARY_DIR}/include)
probe(CUTLASS ${CMAKE_CURRENT_BINARY_DIR}/include/cutlass_features.h ${NVCC} -std=c++20 -w
  --expt-relaxed-constexpr -ccbin ${CMAKE_CXX_COMPILER} ${includes} -arch=sm_90a -ptx -o /dev/null)

run_tool(instances generate cutlass ${tiles} ${PROJECT_BINARY_DIR}/generated/cutlass ${GENAI_OPS_TILES})
list(POP_BACK instances table)
cuda_objects(hopper cuda SOURCES ${instances} CODES sm_90a FLAGS ${includes})
gpu_ops_sources(kernels host sm_90a)
cuda_objects(general cuda SOURCES ${kernels} cutlass_ops/launch.cu CODES ${general_codes}
  FLAGS --fmad=false)
cuda_objects(portable cuda SOURCES cutlass_ops/portable/pipelined.cu cutlass_ops/portable/decode.cu
  cutlass_ops/device.cu CODES ${codes} FLAGS --fmad=false)
cuda_objects(groups cuda SOURCES cutlass_ops/hopper/table.cu CODES sm_90a)
set(units ${portable} ${general} ${groups} ${hopper})

list(TRANSFORM host PREPEND ${PROJECT_SOURCE_DIR}/ REGEX "^[^/]")
add_library(cutlass_host OBJECT ${table} ${host} backend.cpp select.cpp hopper/gemm.cpp
  portable/gemm.cpp)
set_target_properties(cutlass_host PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(cutlass_host PRIVATE ${CUDA_MACROS})
target_link_libraries(cutlass_host PRIVATE genai_ops_options)
add_library(cutlass_ops SHARED ${units} $<TARGET_OBJECTS:cutlass_host>)
# It has a runtime of its own, which it keeps from torch's. Streams belong to the driver.
target_link_libraries(cutlass_ops PRIVATE ${CUDA_LIBRARIES})
target_link_options(cutlass_ops PRIVATE LINKER:-z,defs LINKER:--exclude-libs,ALL)
install_backend(cutlass_ops)

if(GENAI_OPS_SIMULATOR AND sm_90a IN_LIST codes)
  include(${PROJECT_SOURCE_DIR}/gpu_sim/ptx/ptx.cmake)
  add_ptx_simulator(cutlass_sim_sm90 UNITS ${units} OBJECTS $<TARGET_OBJECTS:cutlass_host>)
  # Two targets that share a custom command must not both run it.
  add_dependencies(ptx_machine cutlass_ops)
  install_backend(cutlass_sim_sm90)
endif()

string(JSON CUTLASS_RECORD SET "${CUTLASS_RECORD}" architectures "\"${codes}\"")
set(CUTLASS_RECORD "${CUTLASS_RECORD}" PARENT_SCOPE)
