cmake_minimum_required(VERSION 3.25)
project(gemm_example LANGUAGES CXX)

find_package(genai_ops CONFIG REQUIRED)
add_executable(gemm gemm.cpp)
target_compile_features(gemm PRIVATE cxx_std_11)
target_link_libraries(gemm PRIVATE genai_ops::genai_ops)
