# A user's programs, on the installed package.
cmake_minimum_required(VERSION 3.19)
project(clients C)
find_package(custom_sdpa 0.1 REQUIRED)

add_executable(shared_client ../../cpp-tests/abi/client.c)
target_link_libraries(shared_client PRIVATE custom_sdpa::custom_sdpa)

add_executable(static_client ../../cpp-tests/abi/client.c)
target_link_libraries(static_client PRIVATE custom_sdpa::static)

if(WIN32)
  add_library(plugin MODULE windows/plugin.c)
  target_link_libraries(plugin PRIVATE custom_sdpa::custom_sdpa)
  add_executable(host windows/host.c)
endif()
