# Finds a HIP compiler, and builds a unit with it. Sets HIP_ORIGIN if it finds one.
#
# CMake's own HIP support needs a whole ROCm, and hides the steps. We take the compiler's usual steps
# one by one, so that the simulator is made from the very IR and host object that the GPU gets.

set(toolchains ${PROJECT_SOURCE_DIR}/.toolchains)
set(rocm "")
set(HIP_REFUSED "{}")  # Why each architecture that was asked for is left out.
run_tool(installed rocm ${GENAI_OPS_AMD_ARCHITECTURES})
if(installed)
  string(JSON refused GET "${installed}" refused)
  string(JSON count LENGTH "${refused}")
  # The Clang of `make toolchains` builds every architecture, so it goes before an old ROCm.
  if(count EQUAL 0 OR NOT EXISTS ${toolchains}/rocm/installed)
    string(JSON rocm GET "${installed}" path)
    set(HIP_REFUSED "${refused}")
    foreach(architecture IN LISTS GENAI_OPS_AMD_ARCHITECTURES)
      string(JSON why ERROR_VARIABLE is_accepted GET "${refused}" ${architecture})
      if(NOT is_accepted)
        message(WARNING "${architecture} is left out: ${why}. "
          "`make toolchains AMD_ARCHITECTURES=${architecture}` installs a compiler for it.")
        list(REMOVE_ITEM GENAI_OPS_AMD_ARCHITECTURES ${architecture})
        set(HIP_MISSING "${why}")
      endif()
    endforeach()
    if(NOT GENAI_OPS_AMD_ARCHITECTURES)
      return()
    endif()
  endif()
endif()
if(rocm)
  set(HIP_CLANG ${rocm}/llvm/bin/clang++)
  set(HIP_INCLUDE ${rocm}/include)
  set(HIP_ORIGIN "the ROCm in ${rocm}")
  set(hip_flags --rocm-path=${rocm})
elseif(EXISTS ${toolchains}/rocm/installed)
  find_program(HIP_CLANG clang++-22 REQUIRED)
  run_tool(headers sources hip)
  string(JSON headers GET "${headers}" path)
  set(HIP_INCLUDE ${headers}/include)
  set(HIP_ORIGIN "the Clang of `make toolchains`")
  # Clang cannot tell these headers' version, and no longer defines a macro that they use.
  set(hip_flags --rocm-path=${headers} --hip-version=6.2.41134
    --rocm-device-lib-path=${toolchains}/rocm/lib/amdgcn/bitcode
    -D__AMDGCN_WAVEFRONT_SIZE=GENAI_OPS_WAVE)
else()
  return()
endif()
execute_process(COMMAND ${HIP_CLANG} -print-prog-name=clang-offload-bundler
  OUTPUT_VARIABLE HIP_BUNDLER OUTPUT_STRIP_TRAILING_WHITESPACE)
list(APPEND hip_flags -x hip -std=c++20 -fPIC -fvisibility=hidden -Wall -Wextra -DNDEBUG
  -I${PROJECT_SOURCE_DIR} -isystem ${HIP_INCLUDE})
if(GENAI_OPS_WERROR)
  list(APPEND hip_flags -Werror)
endif()

# Builds each of SOURCES into <folder>/<name>.ll, .hsaco and .o, and sets `result` to the list of
# <folder>/<name>.
function(hip_units result architecture)
  cmake_parse_arguments(PARSE_ARGV 2 unit "" "" "SOURCES;FLAGS;CODEGEN_FLAGS")
  target_flags(macros ${architecture} ${architecture})
  set(folder ${PROJECT_BINARY_DIR}/units/${architecture})
  file(MAKE_DIRECTORY ${folder})
  # Huge pages make Clang a tenth faster on CK's templates.
  set(clang ${CMAKE_COMMAND} -E env GLIBC_TUNABLES=glibc.malloc.hugetlb=1 ${HIP_CLANG})
  set(stems "")
  foreach(source IN LISTS unit_SOURCES)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    cmake_path(GET source STEM name)
    set(stem ${folder}/${name})
    set(compile ${clang} ${hip_flags} ${macros} ${unit_FLAGS} --offload-arch=${architecture}
      -cuid=${name})
    add_custom_command(OUTPUT ${stem}.ll DEPENDS ${source} DEPFILE ${stem}.ll.d VERBATIM
      COMMENT "Compiling ${name} for ${architecture}"
      COMMAND ${compile} -O3 --cuda-device-only -emit-llvm -S ${source} -o ${stem}.ll
        -Xclang -dependency-file -Xclang ${stem}.ll.d -Xclang -sys-header-deps
        -Xclang -MT -Xclang ${stem}.ll)
    add_custom_command(OUTPUT ${stem}.o ${stem}.hsaco DEPENDS ${stem}.ll VERBATIM
      COMMENT "Assembling ${name} for ${architecture}"
      COMMAND ${clang} --target=amdgcn-amd-amdhsa -mcpu=${architecture} -nogpulib -O3
        -Xclang -disable-llvm-passes ${unit_CODEGEN_FLAGS} ${stem}.ll -o ${stem}.hsaco
      COMMAND ${HIP_BUNDLER} --type=o --bundle-align=4096
        --targets=host-${CMAKE_SYSTEM_PROCESSOR}-unknown-linux-gnu,hipv4-amdgcn-amd-amdhsa--${architecture}
        --input=/dev/null --input=${stem}.hsaco --output=${stem}.hipfb
      COMMAND ${compile} -O2 --cuda-host-only -Xclang -fcuda-include-gpubinary -Xclang ${stem}.hipfb
        -c ${source} -o ${stem}.o)
    list(APPEND stems ${stem})
  endforeach()
  set(${result} ${stems} PARENT_SCOPE)
endfunction()

# Sets `result` to what a library of these units and C++ sources links: the target `name`'s objects.
function(hip_objects result name architecture)
  cmake_parse_arguments(PARSE_ARGV 3 part "" "" "UNITS;SOURCES")
  list(TRANSFORM part_UNITS APPEND .o)
  list(TRANSFORM part_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/ REGEX "^[^/]")
  add_library(${name} OBJECT ${part_SOURCES})
  target_flags(macros ${architecture} ${architecture})
  target_compile_definitions(${name} PRIVATE ${macros})
  target_link_libraries(${name} PRIVATE genai_ops_options)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  set(${result} ${part_UNITS} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()
