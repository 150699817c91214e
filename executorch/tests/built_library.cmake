# Stands in for the cargo build, so that programs link the libraries that `make` has built already.
if(NOT TARGET custom_sdpa::custom_sdpa)
  add_library(custom_sdpa::custom_sdpa SHARED IMPORTED GLOBAL)
  set_target_properties(custom_sdpa::custom_sdpa PROPERTIES
    IMPORTED_LOCATION "${BUILT_LIBRARY}"
    IMPORTED_NO_SONAME TRUE
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}/../../include")

  string(REGEX REPLACE "so$" "a" archive "${BUILT_LIBRARY}")
  find_library(OPENBLAS openblas)
  add_library(custom_sdpa::static STATIC IMPORTED GLOBAL)
  set_target_properties(custom_sdpa::static PROPERTIES
    IMPORTED_LOCATION "${archive}"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}/../../include"
    INTERFACE_LINK_LIBRARIES "$<$<BOOL:${OPENBLAS}>:${OPENBLAS}>;pthread;dl;m")
endif()
