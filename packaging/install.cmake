# What `cmake --install` copies. Every path in it is relative, so the tree can be moved.
include(CMakePackageConfigHelpers)

# Inside another project it is left out, unless asked for with `--component custom_sdpa`.
set(component COMPONENT custom_sdpa)
if(NOT PROJECT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()

get_filename_component(archive_name "${archive}" NAME)
list(TRANSFORM system_libraries PREPEND -l OUTPUT_VARIABLE system_flags)
list(JOIN system_flags " " system_flags)
set(files "${PROJECT_BINARY_DIR}/package")
configure_file(packaging/custom_sdpa.pc.in "${files}/custom_sdpa.pc" @ONLY)
configure_file(packaging/custom_sdpa-config.cmake.in "${files}/custom_sdpa-config.cmake" @ONLY)
# The API only grows, so this version serves a request for any earlier one.
write_basic_package_version_file("${files}/custom_sdpa-config-version.cmake"
  VERSION ${version} COMPATIBILITY AnyNewerVersion)

install(TARGETS custom_sdpa_shared EXPORT custom_sdpa-shared
  RUNTIME DESTINATION bin ${component}
  LIBRARY DESTINATION lib ${component}
  ARCHIVE DESTINATION lib ${component})
install(FILES "${archive}" DESTINATION lib ${component})
install(DIRECTORY include/ DESTINATION include ${component})
install(EXPORT custom_sdpa-shared NAMESPACE custom_sdpa:: DESTINATION lib/cmake/custom_sdpa ${component})
install(FILES "${files}/custom_sdpa-config.cmake" "${files}/custom_sdpa-config-version.cmake"
  DESTINATION lib/cmake/custom_sdpa ${component})
install(FILES "${files}/custom_sdpa.pc" DESTINATION lib/pkgconfig ${component})
install(FILES LICENSE-APACHE LICENSE-MIT DESTINATION share/custom_sdpa ${component})
# The ExecuTorch adapter ships as source, to be compiled against the user's ExecuTorch.
install(FILES executorch/CMakeLists.txt DESTINATION share/custom_sdpa/executorch ${component})
install(DIRECTORY executorch/adapter DESTINATION share/custom_sdpa/executorch ${component})
