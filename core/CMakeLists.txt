# Descriptors, formats, validation and lowering. It knows nothing of Python or torch.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(genai_ops_core STATIC ${sources})
# Most of its compile time goes on the same headers, so it is built as one unit.
set_target_properties(genai_ops_core PROPERTIES
  POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(genai_ops_core PUBLIC genai_ops_options ${CMAKE_DL_LIBS})
# GCC 12 sees an overlap or an overflow in `"text" + std::string`.
target_compile_options(genai_ops_core PUBLIC
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-stringop-overflow;-Wno-array-bounds>")
