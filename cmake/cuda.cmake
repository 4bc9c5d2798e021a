# Finds nvcc, and builds a unit with it. Sets CUDA_ORIGIN if it finds one.
#
# CMake's own CUDA support is not optional once enabled, and does not know the layout of NVIDIA's
# wheels.
find_program(NVCC nvcc NO_CACHE HINTS $ENV{CUDA_HOME}/bin
  PATHS /usr/local/cuda/bin ${PROJECT_SOURCE_DIR}/.toolchains/cuda/nvidia/cu13/bin)
if(NOT NVCC)
  return()
endif()
execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE about)
string(REGEX MATCH "V([0-9.]+)" _ "${about}")
set(nvcc_version ${CMAKE_MATCH_1})
if(nvcc_version VERSION_LESS 12.3)
  message(WARNING "${NVCC} is version ${nvcc_version}, and CUTLASS's kernels need 12.3 or later.")
  return()
endif()
execute_process(COMMAND ${NVCC} --dryrun -c nothing.cu ERROR_VARIABLE steps)
string(REGEX MATCH " TOP=([^\n]+)" _ "${steps}")
set(cuda_home ${CMAKE_MATCH_1})
find_library(CUDA_RUNTIME cudart_static NO_CACHE REQUIRED HINTS ${cuda_home} PATH_SUFFIXES lib64 lib)
find_path(CUDA_INCLUDE cuda.h NO_CACHE REQUIRED HINTS ${cuda_home}/include)
find_package(Threads REQUIRED)
set(CUDA_LIBRARIES ${CUDA_RUNTIME} Threads::Threads ${CMAKE_DL_LIBS} rt)
string(REGEX MATCH "^([0-9]+)\\.([0-9]+)" _ ${nvcc_version})
math(EXPR CUDA_VERSION_NUMBER "100 * ${CMAKE_MATCH_1} + ${CMAKE_MATCH_2}")
set(CUDA_ORIGIN "nvcc ${nvcc_version}")
target_flags(CUDA_MACROS sm_90a CUDA)

# Builds each of SOURCES for each of CODES, such as sm_80 or compute_80, and sets `result` to the
# objects. Beside each lies the PTX that its machine code was made from, for the simulator.
function(cuda_objects result folder)
  cmake_parse_arguments(PARSE_ARGV 2 unit "" "" "SOURCES;FLAGS;CODES")
  set(flags ${CUDA_MACROS})
  foreach(code IN LISTS unit_CODES)
    string(REPLACE sm_ compute_ virtual ${code})
    list(APPEND flags -gencode=arch=${virtual},code=${code})
  endforeach()
  if(GENAI_OPS_WERROR)
    list(APPEND flags -Werror=all-warnings)
  endif()
  set(folder ${PROJECT_BINARY_DIR}/units/${folder})
  file(MAKE_DIRECTORY ${folder})
  set(objects "")
  foreach(source IN LISTS unit_SOURCES)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    cmake_path(GET source STEM name)
    set(object ${folder}/${name}.o)
    set(steps ${folder}/${name}.steps)
    add_custom_command(OUTPUT ${object} ${folder}/${name}.ptx DEPENDS ${source} DEPFILE ${object}.d VERBATIM
      COMMENT "Compiling ${name} for CUDA"
      COMMAND ${CMAKE_COMMAND} -E rm -rf ${steps} COMMAND ${CMAKE_COMMAND} -E make_directory ${steps}
      COMMAND ${CMAKE_COMMAND} -E env GLIBC_TUNABLES=glibc.malloc.hugetlb=1 ${NVCC} -std=c++20 -O2
        -DNDEBUG --expt-relaxed-constexpr -ccbin ${CMAKE_CXX_COMPILER} -I${PROJECT_SOURCE_DIR}
        -Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off ${flags} ${unit_FLAGS}
        -MD -MF ${object}.d -c ${source} -o ${object} --keep --keep-dir ${steps}
      COMMAND sh -c [[cat "$0"/*.ptx > "$1" && rm -r "$0"]] ${steps} ${folder}/${name}.ptx)
    list(APPEND objects ${object})
  endforeach()
  set(${result} ${objects} PARENT_SCOPE)
endfunction()
