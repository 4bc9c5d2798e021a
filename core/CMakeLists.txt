find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_DOMAIN genai_ops NB_SUPPRESS_WARNINGS NOMINSIZE
  arguments.cpp call.cpp module.cpp route.cpp tensor.cpp tuning.cpp
  gemm/forms.cpp gemm/scales.cpp gemm/run.cpp
  gemm/single_ops.cpp gemm/grouped_ops.cpp gemm/list_ops.cpp gemm/linear_op.cpp
  quantize/quantize.cpp quantize/row_ops.cpp quantize/block_ops.cpp quantize/whole_ops.cpp
  quantize/pointwise_ops.cpp sparse/tbe_op.cpp sparse/bucketize_ops.cpp)
target_precompile_headers(_core PRIVATE call.h)
target_link_libraries(_core PRIVATE genai_ops_options ${CMAKE_DL_LIBS})
# GCC 12 sees an overlap or an overflow in `"text" + std::string`.
target_compile_options(_core PRIVATE
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-stringop-overflow;-Wno-array-bounds>")
target_compile_definitions(_core PRIVATE
  GENAI_OPS_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
install(TARGETS _core LIBRARY DESTINATION genai_ops)
