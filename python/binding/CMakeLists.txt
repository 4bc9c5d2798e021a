find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# A wheel's module uses Python's stable ABI, and the package nanobind-backend supplies the rest.
if(SKBUILD_SABI_COMPONENT)
  set(stable_abi BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_core NB_DOMAIN genai_ops NB_SUPPRESS_WARNINGS NOMINSIZE ${stable_abi} module.cpp)
target_link_libraries(_core PRIVATE genai_ops_core)
target_compile_definitions(_core PRIVATE
  GENAI_OPS_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _core LIBRARY DESTINATION genai_ops)
