# test_selective_build.py builds this with one of ExecuTorch's selection variables set.
cmake_minimum_required(VERSION 3.19)
project(selective LANGUAGES CXX)

find_package(executorch CONFIG REQUIRED)
add_subdirectory(../.. custom_sdpa_executorch)

add_executable(selective main.cpp)
target_link_libraries(selective PRIVATE custom_sdpa::executorch_static ${EXECUTORCH_LIBRARIES})
