# The library behind <genai_ops/genai_ops.h>, and its CMake package.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(genai_ops SHARED ${sources})
add_library(genai_ops::genai_ops ALIAS genai_ops)
set_target_properties(genai_ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(genai_ops PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${include_folder}>)
target_compile_definitions(genai_ops PRIVATE GENAI_OPS_VERSION="${PROJECT_VERSION}")
target_link_libraries(genai_ops PRIVATE genai_ops_core $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_link_options(genai_ops PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# It loads the back ends from beside itself, or from a folder genai_ops/ there.
get_property(backends GLOBAL PROPERTY GENAI_OPS_BACKENDS)
set(links $<TARGET_FILE_DIR:genai_ops>/genai_ops)
add_custom_command(TARGET genai_ops POST_BUILD VERBATIM
  COMMAND ${CMAKE_COMMAND} -E make_directory ${links})
foreach(backend IN LISTS backends)
  add_dependencies(genai_ops ${backend})
  add_custom_command(TARGET genai_ops POST_BUILD VERBATIM COMMAND ${CMAKE_COMMAND} -E
    create_symlink $<TARGET_FILE:${backend}> ${links}/$<TARGET_FILE_NAME:${backend}>)
endforeach()

include(CMakePackageConfigHelpers)
write_basic_package_version_file(genai_opsConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS genai_ops EXPORT genai_ops LIBRARY DESTINATION ${library_folder})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ DESTINATION ${include_folder})
install(EXPORT genai_ops NAMESPACE genai_ops:: FILE genai_opsTargets.cmake
  DESTINATION ${package_folder})
install(FILES genai_opsConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/genai_opsConfigVersion.cmake
  DESTINATION ${package_folder})
