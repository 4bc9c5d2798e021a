add_library(cpu_ops SHARED
  backend.cpp memory.cpp isa/detect.cpp
  gemm/gemm.cpp gemm/groups.cpp gemm/select.cpp gemm/widen_x.cpp gemm/workspace.cpp
  quantize/pointwise.cpp quantize/quantize.cpp quantize/whole.cpp
  tbe/lookup.cpp bucketize/bucketize.cpp bucketize/permute.cpp)
set_target_properties(cpu_ops PROPERTIES SUFFIX .so)
target_link_libraries(cpu_ops PRIVATE genai_ops_options)

find_package(OpenMP)
if(OpenMP_CXX_FOUND)
  target_link_libraries(cpu_ops PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "The compiler has no OpenMP, so the CPU kernels will use one thread.")
endif()

# Only an instruction set's own folder gets its flags; the rest must run on any CPU.
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(avx512vnni_flags ${avx512_flags} -mavx512vnni)
set(avx512bf16_flags ${avx512vnni_flags} -mavx512bf16 -mavx512vbmi)
set(amx_flags ${avx512bf16_flags} -mamx-tile -mamx-bf16 -mamx-int8)

set(instruction_sets generic)
if(GENAI_OPS_SIMDE OR CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND instruction_sets avx2 avx512 avx512vnni avx512bf16 amx)
endif()
if(GENAI_OPS_SIMDE)
  target_compile_definitions(cpu_ops PRIVATE GENAI_OPS_EMULATE)
  target_include_directories(cpu_ops SYSTEM PRIVATE ${GENAI_OPS_SIMDE})
endif()
foreach(isa IN LISTS instruction_sets)
  if(GENAI_OPS_SIMDE)
    set(flags -O1 -Wno-psabi)
  else()
    set(flags ${${isa}_flags})
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC 12 warns about the deliberately undefined values in its own intrinsics.
    list(APPEND flags -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  file(GLOB sources CONFIGURE_DEPENDS isa/${isa}/*.cpp)
  target_sources(cpu_ops PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "${flags}")
endforeach()

install(TARGETS cpu_ops LIBRARY DESTINATION genai_ops)
