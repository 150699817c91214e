# Usage: cmake -DINPUT=RUST.a -DARCHIVE=OUT.a [-DOBJECT=OUT.o] [-DLD=...] [-DOBJCOPY=...] [-DAR=...]
#              [-DLD_FLAGS=...] [-DMACH_O=ON -DRUSTC=...] -P seal.cmake
# Links a Rust static library into one object in which only the C API is global, and archives that.
# The Rust runtime inside then cannot clash with that of another Rust library in the same program.
cmake_minimum_required(VERSION 3.19)
include("${CMAKE_CURRENT_LIST_DIR}/exports.cmake")

foreach(tool LD OBJCOPY AR)
  if(NOT ${tool})
    string(TOLOWER ${tool} ${tool})
  endif()
endforeach()
set(object "${OBJECT}")
if(NOT OBJECT)
  set(object "${ARCHIVE}.o")
endif()

function(run)
  execute_process(COMMAND ${ARGV} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

separate_arguments(flags UNIX_COMMAND "${LD_FLAGS}")
if(MACH_O)
  # Xcode has no objcopy, but Rust has one, which finds LLVM only if it is told where.
  execute_process(COMMAND "${RUSTC}" --print sysroot
                  OUTPUT_VARIABLE sysroot OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB rust_objcopy "${sysroot}/lib/rustlib/*/bin/rust-objcopy")
  if(NOT rust_objcopy)
    message(FATAL_ERROR "There is no rust-objcopy under ${sysroot}; expected a toolchain from rustup.")
  endif()
  list(GET rust_objcopy 0 rust_objcopy)
  # Apple's linker finds the unwinder's personality routine by name, so that stays global, under a
  # name of ours. Apple's other tools stop at bitcode from a newer LLVM than theirs.
  set(personality custom_sdpa_eh_personality)
  run("${CMAKE_COMMAND}" -E env "LD_LIBRARY_PATH=${sysroot}/lib" "DYLD_LIBRARY_PATH=${sysroot}/lib"
      "${rust_objcopy}" --redefine-sym _rust_eh_personality=_${personality}
      --remove-section=__LLVM,__bitcode --remove-section=__LLVM,__cmdline "${INPUT}" "${object}.a")
  foreach(name IN LISTS exports personality)
    list(APPEND flags -u _${name} -exported_symbol _${name})
  endforeach()
  run("${LD}" -r -S ${flags} "${object}.a" -o "${object}")
  file(REMOVE "${object}.a")
else()
  list(TRANSFORM exports PREPEND --undefined= OUTPUT_VARIABLE roots)
  run("${LD}" ${flags} --relocatable --gc-sections ${roots} "${INPUT}" -o "${object}")
  # A section group would be discarded for another library's of the same name.
  run("${OBJCOPY}" --wildcard --keep-global-symbol=custom_sdpa_* --strip-debug
      --remove-section=.group --remove-section=.llvmbc --remove-section=.llvmcmd "${object}")
endif()

# The archive may be the input, which is a hard link into cargo's cache: replace it, don't write to it.
file(REMOVE "${ARCHIVE}")
run("${AR}" rcs "${ARCHIVE}" "${object}")
if(NOT OBJECT)
  file(REMOVE "${object}")
endif()
