# Builds the NVIDIA simulator.
set(ptx_folder ${CMAKE_CURRENT_LIST_DIR})

# A back end from the UNITS and other OBJECTS of a GPU library, whose kernels run on the CPU.
function(add_ptx_simulator name)
  cmake_parse_arguments(PARSE_ARGV 1 sim "" "" "UNITS;OBJECTS")
  list(TRANSFORM sim_UNITS REPLACE "\\.o$" .ptx OUTPUT_VARIABLE modules)
  set(text ".section .rodata\n.globl embedded_ptx\n.hidden embedded_ptx\nembedded_ptx:\n")
  foreach(module IN LISTS modules)
    cmake_path(GET module STEM unit)
    string(APPEND text ".asciz \"${unit}\"\n.incbin \"${module}\"\n.byte 0\n")
  endforeach()
  set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_ptx.cpp)
  file(CONFIGURE OUTPUT ${embedded} CONTENT "asm(R\"(${text}.byte 0\n.previous)\");\n")
  set_source_files_properties(${embedded} PROPERTIES OBJECT_DEPENDS "${modules}")

  set(models arithmetic barriers conversions copies decode machine memory products sources)
  list(TRANSFORM models REPLACE ".+" "${ptx_folder}/\\0.cpp")
  add_library(ptx_machine OBJECT ${models} ${embedded})
  set_target_properties(ptx_machine PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(ptx_machine PRIVATE GENAI_OPS_CUDA_VERSION=${CUDA_VERSION_NUMBER})
  target_link_libraries(ptx_machine PUBLIC genai_ops_options)

  add_executable(ptx_check ${ptx_folder}/check.cpp)
  target_link_libraries(ptx_check PRIVATE ptx_machine)
  add_custom_command(OUTPUT ptx_checked DEPENDS ptx_check VERBATIM
    COMMENT "Checking that the simulator knows every instruction"
    COMMAND ptx_check COMMAND ${CMAKE_COMMAND} -E touch ptx_checked)

  add_library(${name} SHARED ${sim_UNITS} ${sim_OBJECTS} ptx_checked ${ptx_folder}/driver.cpp
    ${ptx_folder}/runtime.cpp ${ptx_folder}/../launches.cpp)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDA_INCLUDE})
  target_link_libraries(${name} PRIVATE ptx_machine)
  target_link_options(${name} PRIVATE LINKER:-z,defs LINKER:--wrap=dlopen,--wrap=dlsym
    LINKER:--version-script=${ptx_folder}/../exports.map)
endfunction()
