# One library for each architecture: CK's FP8 type differs between them, and a device loads only its
# own. The target `ck_ops` builds them all.
set(includes -isystem ${CMAKE_CURRENT_SOURCE_DIR}/config -isystem ${CK_PATH}/include
  -isystem ${CMAKE_CURRENT_BINARY_DIR}/include)
probe(CK ${CMAKE_CURRENT_BINARY_DIR}/include/ck_features.h ${HIP_CLANG} ${hip_flags} ${includes}
  -DGENAI_OPS_WAVE=64 -w --offload-arch=gfx942 --cuda-device-only -fsyntax-only)

add_custom_target(ck_ops)
foreach(architecture IN LISTS GENAI_OPS_AMD_ARCHITECTURES)
  run_tool(instances generate ck ${architecture} ${PROJECT_BINARY_DIR}/generated/${architecture}
    ${GENAI_OPS_TILES})
  list(POP_BACK instances table)
  if(NOT instances)
    message(WARNING "third_party/pins.toml excludes every instance for ${architecture}.")
    continue()
  endif()
  string(JSON shared_kib GET "${ARCHITECTURES}" ${architecture} shared_kib)
  # As in CK's own builds, everything is inlined. The hooks of ck_compat.h need that.
  set(flags ${includes} -ffp-contract=on -mllvm=-amdgpu-inline-max-bb=0
    -mllvm=-inline-threshold=100000 -DGENAI_OPS_SHARED_KIB=${shared_kib})
  # CK's pipelines schedule their own instructions, and its build asks for the same.
  set(codegen -mllvm=-enable-post-misched=0 -mllvm=--lsr-drop-solution=1)
  string(JSON own_codegen GET "${ARCHITECTURES}" ${architecture} codegen)
  string(REGEX MATCHALL "-[^\"]+" own_codegen "${own_codegen}")
  list(APPEND codegen ${own_codegen})
  # Inlining before all else saves the largest block-scaled tile a spill, and slows smaller ones.
  set(block_scaled ${instances})
  list(FILTER block_scaled INCLUDE REGEX "/blockwise_128x128x[^/]*$")
  list(FILTER instances EXCLUDE REGEX "/blockwise_128x128x[^/]*$")
  hip_units(block_units ${architecture} SOURCES ${block_scaled} CODEGEN_FLAGS ${codegen}
    FLAGS ${flags} -mllvm=-amdgpu-early-inline-all=true -mllvm=-amdgpu-function-calls=false)
  hip_units(ck_units ${architecture} SOURCES ${instances} FLAGS ${flags} CODEGEN_FLAGS ${codegen})
  list(APPEND ck_units ${block_units})
  gpu_ops_sources(kernels host ${architecture})
  hip_units(own_units ${architecture} SOURCES ${kernels} ck_ops/reduce.hip ck_ops/skinny.hip
    ck_ops/table.hip FLAGS -ffp-contract=off)
  hip_objects(objects ck_host_${architecture} ${architecture} UNITS ${ck_units} ${own_units}
    SOURCES ${table} ${host} ck_ops/backend.cpp ck_ops/select.cpp)

  # It names no HIP runtime, and takes the one that torch has loaded: streams belong to a runtime,
  # and torch's own changes with its releases.
  add_library(ck_ops_${architecture} SHARED ${objects})
  set_target_properties(ck_ops_${architecture} PROPERTIES LINKER_LANGUAGE CXX)
  add_dependencies(ck_ops ck_ops_${architecture})
  install_backend(ck_ops_${architecture})

  if(GENAI_OPS_SIMULATOR AND SIMULATOR_FOUND)
    add_simulator(ck_sim_${architecture} ${architecture} UNITS ${ck_units} ${own_units}
      OBJECTS ${objects})
    # Two targets that share a custom command must not both run it.
    add_dependencies(ck_sim_${architecture} ck_ops_${architecture})
    install_backend(ck_sim_${architecture})
  endif()
endforeach()
