# Makes custom_sdpa::static and custom_sdpa::custom_sdpa of `rust_archive`. Sets `archive`, and
# `system_libraries` to what that needs.

if(WIN32)
  set(system_libraries kernel32 ntdll userenv ws2_32 dbghelp)
elseif(ANDROID)
  set(system_libraries dl m log)
elseif(APPLE)
  set(system_libraries "")
else()
  set(system_libraries pthread dl m)
endif()
if(CUSTOM_SDPA_BLAS)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(CUSTOM_SDPA_OPENBLAS REQUIRED openblas)
  list(PREPEND system_libraries openblas)
endif()

# With Microsoft's tools, custom_sdpa.lib is the DLL's import library.
if(rust_target MATCHES "msvc$")
  set(archive "${PROJECT_BINARY_DIR}/custom_sdpa_static.lib")
else()
  set(archive "${PROJECT_BINARY_DIR}/libcustom_sdpa.a")
endif()

include("${CMAKE_CURRENT_LIST_DIR}/exports.cmake")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")

if(WIN32)
  # Windows' linkers cannot merge objects, so the archive stays as cargo made it.
  add_custom_command(OUTPUT "${archive}" DEPENDS "${rust_archive}"
    COMMAND "${CMAKE_COMMAND}" -E copy "${rust_archive}" "${archive}" VERBATIM)
  list(JOIN exports "\n" lines)
  set(shared_source "${PROJECT_BINARY_DIR}/custom_sdpa.def")
  file(CONFIGURE OUTPUT "${shared_source}" CONTENT "EXPORTS\n${lines}\n")
else()
  # Given only an archive, not every linker can tell what it is linking for.
  set(ld_flags "-m elf_x86_64")
  if(rust_target MATCHES "^aarch64")
    set(ld_flags "-m aarch64linux")
  endif()
  set(mach_o OFF)
  if(rust_target MATCHES "^([^-]+)-apple-(.+)")
    set(mach_o ON)
    string(REPLACE aarch64 arm64 architecture ${CMAKE_MATCH_1})
    # The first versions with Arm Macs and their simulators, unless the app asks for another.
    if(CMAKE_MATCH_2 STREQUAL "darwin")
      set(platform macos)
      set(oldest 11.0)
    else()
      set(platform ios)
      set(oldest 14.0)
      if(rust_target MATCHES "^x86_64|-sim$")
        set(platform ios-simulator)
      endif()
    endif()
    if(CMAKE_OSX_DEPLOYMENT_TARGET)
      set(oldest ${CMAKE_OSX_DEPLOYMENT_TARGET})
    endif()
    set(ld_flags "-arch ${architecture} -platform_version ${platform} ${oldest} ${oldest}")
    find_program(CUSTOM_SDPA_RUSTC rustc HINTS "$ENV{HOME}/.cargo/bin" NO_CMAKE_FIND_ROOT_PATH REQUIRED)
  endif()
  set(shared_source "${PROJECT_BINARY_DIR}/custom_sdpa.o")
  set(seal "${CMAKE_CURRENT_LIST_DIR}/seal.cmake")
  add_custom_command(OUTPUT "${archive}" "${shared_source}" DEPENDS "${rust_archive}" "${seal}"
    COMMAND "${CMAKE_COMMAND}" "-DINPUT=${rust_archive}" "-DARCHIVE=${archive}"
            "-DOBJECT=${shared_source}" "-DLD=${CMAKE_LINKER}" "-DOBJCOPY=${CMAKE_OBJCOPY}"
            "-DAR=${CMAKE_AR}" "-DLD_FLAGS=${ld_flags}" -DMACH_O=${mach_o}
            "-DRUSTC=${CUSTOM_SDPA_RUSTC}" -P "${seal}"
    VERBATIM)
endif()
add_custom_target(custom_sdpa_archive ALL DEPENDS "${archive}")
add_dependencies(custom_sdpa_archive custom_sdpa_cargo)

add_library(custom_sdpa::static STATIC IMPORTED GLOBAL)
add_dependencies(custom_sdpa::static custom_sdpa_archive)
set_target_properties(custom_sdpa::static PROPERTIES
  IMPORTED_LOCATION "${archive}"
  INTERFACE_INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/include"
  INTERFACE_LINK_DIRECTORIES "${CUSTOM_SDPA_OPENBLAS_LIBRARY_DIRS}"
  INTERFACE_LINK_LIBRARIES "${system_libraries}")

# Xcode and Visual Studio link nothing for a target that compiles nothing.
set(placeholder "${PROJECT_BINARY_DIR}/placeholder.c")
file(CONFIGURE OUTPUT "${placeholder}" CONTENT "typedef int placeholder;\n")

add_library(custom_sdpa_shared SHARED "${placeholder}" "${shared_source}")
add_library(custom_sdpa::custom_sdpa ALIAS custom_sdpa_shared)
add_dependencies(custom_sdpa_shared custom_sdpa_archive)
set_target_properties(custom_sdpa_shared PROPERTIES OUTPUT_NAME custom_sdpa EXPORT_NAME custom_sdpa)
target_include_directories(custom_sdpa_shared INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" $<INSTALL_INTERFACE:include>)
target_link_directories(custom_sdpa_shared PRIVATE ${CUSTOM_SDPA_OPENBLAS_LIBRARY_DIRS})
target_link_libraries(custom_sdpa_shared PRIVATE "$<$<BOOL:${WIN32}>:${archive}>" ${system_libraries})

# The 0 is the ABI's version. It changes only if a released declaration breaks. An APK packs only
# names that end in .so.
if(NOT ANDROID)
  set_target_properties(custom_sdpa_shared PROPERTIES VERSION ${version} SOVERSION 0)
endif()

if(rust_target MATCHES "msvc$")
  set(link_options /OPT:REF)
elseif(APPLE)
  set(link_options -dead_strip -x -unexported_symbol _custom_sdpa_eh_personality)
elseif(WIN32)
  set(link_options --gc-sections --strip-all)
  # The DLL then needs none of MinGW's beside it.
  target_link_options(custom_sdpa_shared PRIVATE -static)
else()
  set(link_options --gc-sections --strip-all -z relro -z now)
  if(ANDROID)
    # Android 15 may have 16 KiB pages, for which an NDK before r28 does not align.
    list(APPEND link_options -z max-page-size=16384)
  endif()
endif()
list(JOIN link_options "," link_options)
target_link_options(custom_sdpa_shared PRIVATE "LINKER:${link_options}")
