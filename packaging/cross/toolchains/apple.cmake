# Stands in for Xcode: clang, with the Linux build of Apple's linker. apple.sh gives the system.
get_filename_component(linker
  "${CMAKE_CURRENT_LIST_DIR}/../../../.tools/apple/ld64/bin/arm64-apple-darwin20.0.0-ld" ABSOLUTE)
set(CMAKE_LINKER "${linker}" CACHE FILEPATH "")
set(CMAKE_C_COMPILER clang)
set(CMAKE_OSX_ARCHITECTURES arm64 CACHE STRING "")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
foreach(kind EXE SHARED)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "--ld-path=${linker} -mlinker-version=956")
endforeach()
find_program(CMAKE_INSTALL_NAME_TOOL NAMES llvm-install-name-tool llvm-install-name-tool-14 REQUIRED)
