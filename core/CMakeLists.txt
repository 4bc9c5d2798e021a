find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_DOMAIN genai_ops NB_SUPPRESS_WARNINGS NOMINSIZE
  call.cpp gemm.cpp module.cpp quantize.cpp tensor.cpp)
target_link_libraries(_core PRIVATE genai_ops_options ${CMAKE_DL_LIBS})
# GCC 12 sees an overlap in every `"text" + std::string`.
target_compile_options(_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
target_compile_definitions(_core PRIVATE
  GENAI_OPS_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _core LIBRARY DESTINATION genai_ops)
