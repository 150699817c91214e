# custom_sdpa::executorch and custom_sdpa::executorch_static: linking one registers this library's
# kernels with ExecuTorch. They bring the shared and the static custom_sdpa.
cmake_minimum_required(VERSION 3.19)
project(custom_sdpa_executorch LANGUAGES CXX)

if(NOT TARGET custom_sdpa::custom_sdpa)
  add_subdirectory(.. custom_sdpa)
endif()
if(NOT TARGET executorch_core)
  find_package(executorch CONFIG REQUIRED)
endif()

add_library(custom_sdpa_executorch_runtime INTERFACE)
target_compile_features(custom_sdpa_executorch_runtime INTERFACE cxx_std_17)
target_include_directories(custom_sdpa_executorch_runtime INTERFACE adapter/include)
if(TARGET executorch_core)
  # ExecuTorch built from source.
  target_link_libraries(custom_sdpa_executorch_runtime
                        INTERFACE executorch_core $<TARGET_NAME_IF_EXISTS:extension_threadpool>)
else()
  # The wheel. Its variables, unlike its targets, are there with CMake older than 3.28.
  target_include_directories(custom_sdpa_executorch_runtime SYSTEM
                             INTERFACE ${EXECUTORCH_INCLUDE_DIRS})
  target_compile_definitions(custom_sdpa_executorch_runtime
                             INTERFACE ${EXECUTORCH_COMPILE_DEFINITIONS})
  foreach(name executorch executorch_threadpool)
    set(file "${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
    target_link_libraries(custom_sdpa_executorch_runtime
                          INTERFACE "${EXECUTORCH_RUNTIME_LIBRARY_DIR}/${file}")
  endforeach()
endif()

include(adapter/selective_build.cmake)
custom_sdpa_selection_definition(selection)

function(custom_sdpa_add_adapter name library)
  set(target custom_sdpa_${name})
  add_library(
    ${target} STATIC EXCLUDE_FROM_ALL
    adapter/context.cpp adapter/general_sdpa.cpp adapter/kernel_keys.cpp adapter/kernels.cpp
    adapter/kv_session.cpp adapter/layer_cache.cpp adapter/llama_ops.cpp adapter/ops.cpp
    adapter/tensor_buffer.cpp)
  add_library(custom_sdpa::${name} ALIAS ${target})
  # As one translation unit, ExecuTorch's headers are parsed once.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON
                                             UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${target} PRIVATE ${selection})
  target_link_libraries(${target} PUBLIC ${library} custom_sdpa_executorch_runtime)
  # A program need not call the adapter, so the linker is told to keep the file that registers it.
  target_link_options(${target} INTERFACE
                      "LINKER:-u,$<$<BOOL:${APPLE}>:_>custom_sdpa_executorch_call_count")
endfunction()

custom_sdpa_add_adapter(executorch custom_sdpa::custom_sdpa)
custom_sdpa_add_adapter(executorch_static custom_sdpa::static)
