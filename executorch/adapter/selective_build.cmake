# A selective build of ExecuTorch sizes its kernel registry for the ops that it selects, and aborts
# at one entry more. So the adapter then registers those of the selected ops that are its own.

set(CUSTOM_SDPA_EXECUTORCH_OPS "" CACHE STRING
    "The only ops that the adapter registers; by default, those of ExecuTorch's selective build")

# Sets `result` to the compile definition that kernels.cpp reads, or to nothing for every op.
function(custom_sdpa_selection_definition result)
  set(op_name "(llama|custom_sdpa|kvcache)::[a-z_]+")
  set(files ${EXECUTORCH_SELECT_OPS_MODEL} ${EXECUTORCH_SELECT_OPS_YAML})
  if(CUSTOM_SDPA_EXECUTORCH_OPS)
    set(text "${CUSTOM_SDPA_EXECUTORCH_OPS}")
  elseif((EXECUTORCH_SELECT_OPS_LIST OR files) AND NOT MAX_KERNEL_NUM
         AND NOT EXECUTORCH_MAX_KERNEL_NUM)
    set(text "${EXECUTORCH_SELECT_OPS_LIST}")
    foreach(file IN LISTS files)
      get_filename_component(file "${file}" ABSOLUTE BASE_DIR "${CMAKE_SOURCE_DIR}")
      # A .pte holds the names of its ops as plain strings. "#" starts a comment in YAML.
      file(STRINGS "${file}" lines REGEX "^[^#]*${op_name}")
      string(APPEND text " ${lines}")
      set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
    endforeach()
  else()
    set(${result} "" PARENT_SCOPE)
    return()
  endif()
  string(REGEX MATCHALL "${op_name}" ops "${text}")
  list(REMOVE_DUPLICATES ops)
  list(SORT ops)
  list(JOIN ops "," ops)
  message(STATUS "custom_sdpa: the ExecuTorch adapter registers only [${ops}]")
  set(${result} "CUSTOM_SDPA_EXECUTORCH_OPS=\",${ops},\"" PARENT_SCOPE)
endfunction()
