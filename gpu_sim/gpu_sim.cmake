# Builds the AMD simulator's libraries. Sets SIMULATOR_FOUND if it can.
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost CONFIG QUIET COMPONENTS context)
set(SIMULATOR_FOUND ${Boost_FOUND})
# Conversions of bf16, which GCC 12's library lacks.
execute_process(COMMAND ${HIP_CLANG} --rtlib=compiler-rt -print-libgcc-file-name
  OUTPUT_VARIABLE clang_builtins OUTPUT_STRIP_TRAILING_WHITESPACE)
file(GLOB retarget_scripts ${CMAKE_CURRENT_LIST_DIR}/*.py)

# A back end from the OBJECTS of a GPU library, whose UNITS' kernels run on the CPU.
function(add_simulator name architecture)
  cmake_parse_arguments(PARSE_ARGV 2 sim "" "" "UNITS;OBJECTS")
  set(folder ${PROJECT_SOURCE_DIR}/gpu_sim)
  add_library(${name} SHARED ${sim_OBJECTS}
    ${folder}/intrinsics.cpp ${folder}/launches.cpp ${folder}/machine.cpp ${folder}/mfma.cpp
    ${folder}/runtime.cpp)
  foreach(stem IN LISTS sim_UNITS)
    cmake_path(GET stem FILENAME unit)
    target_sources(${name} PRIVATE ${stem}.sim.o)
    # The IR is optimised already, and must not be again: lanes share LDS behind the host's back.
    add_custom_command(OUTPUT ${stem}.sim.o DEPENDS ${stem}.ll ${retarget_scripts} VERBATIM
      COMMENT "Retargeting ${unit} for ${architecture}" WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
      COMMAND ${Python_EXECUTABLE} -B -m gpu_sim.retarget ${stem}.ll ${stem}.sim.ll
      COMMAND ${HIP_CLANG} -O0 -fPIC -Wno-override-module -c ${stem}.sim.ll -o ${stem}.sim.o)
  endforeach()
  target_flags(macros ${architecture} ${architecture})
  target_compile_definitions(${name} PRIVATE ${macros} __HIP_PLATFORM_AMD__)
  target_compile_options(${name} PRIVATE -fopenmp-simd)
  target_include_directories(${name} SYSTEM PRIVATE ${HIP_INCLUDE})
  target_link_libraries(${name} PRIVATE genai_ops_options Boost::context ${clang_builtins})
  target_link_options(${name} PRIVATE LINKER:-z,defs LINKER:--version-script=${folder}/exports.map)
endfunction()
