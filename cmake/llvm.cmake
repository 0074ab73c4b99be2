# Finds LLVM through llvm-config, and defines the target mlower_llvm. LLVM's own CMake package would
# need a C++ compiler and the development files of every library that LLVM was built with.

find_program(MLOWER_LLVM_CONFIG
  NAMES llvm-config-19 llvm-config-22 llvm-config-21 llvm-config-20 llvm-config-18 llvm-config-17
        llvm-config-16 llvm-config
  DOC "The llvm-config of the LLVM to build against")
if(NOT MLOWER_LLVM_CONFIG)
  message(FATAL_ERROR "LLVM 16 to 22 is needed. Install llvm-19-dev, or set MLOWER_LLVM_CONFIG.")
endif()

function(llvm_config result)
  execute_process(COMMAND ${MLOWER_LLVM_CONFIG} ${ARGN} OUTPUT_VARIABLE output
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

llvm_config(MLOWER_LLVM_VERSION --version)
if(MLOWER_LLVM_VERSION VERSION_LESS 16 OR MLOWER_LLVM_VERSION VERSION_GREATER_EQUAL 23)
  message(FATAL_ERROR "${MLOWER_LLVM_CONFIG} is LLVM ${MLOWER_LLVM_VERSION}, and 16 to 22 is "
                      "needed. Install llvm-19-dev, or set MLOWER_LLVM_CONFIG.")
endif()
message(STATUS "LLVM ${MLOWER_LLVM_VERSION}: ${MLOWER_LLVM_CONFIG}")

# The back ends for `--target`, of which a home-made LLVM may have only this machine's.
llvm_config(llvm_targets --targets-built)
separate_arguments(llvm_targets)
list(FILTER llvm_targets INCLUDE REGEX "^(X86|AArch64)$")
list(TRANSFORM llvm_targets TOUPPER OUTPUT_VARIABLE MLOWER_LLVM_TARGETS)
list(TRANSFORM MLOWER_LLVM_TARGETS PREPEND MLOWER_HAS_)

llvm_config(llvm_headers --includedir)
if(MLOWER_STATIC)
  llvm_config(llvm_folder --libdir)
  llvm_config(llvm_archives --link-static --libnames core analysis passes ${llvm_targets})
  separate_arguments(llvm_libraries UNIX_COMMAND "${llvm_archives}")
  list(TRANSFORM llvm_libraries PREPEND ${llvm_folder}/)
  # Of the libraries that LLVM was built with, these are the ones that its code generator uses.
  foreach(name zstd z tinfo)
    find_library(MLOWER_LIB_${name} NAMES lib${name}.a lib${name}.so.1 lib${name}.so.6 REQUIRED)
    list(APPEND llvm_libraries ${MLOWER_LIB_${name}})
  endforeach()
  list(APPEND llvm_libraries -l:libstdc++.a m -static-libgcc -Wl,--gc-sections)
else()
  execute_process(COMMAND ${MLOWER_LLVM_CONFIG} --link-shared --libfiles OUTPUT_VARIABLE llvm_link
                  OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE llvm_status ERROR_QUIET)
  if(NOT llvm_status EQUAL 0)
    message(FATAL_ERROR "The LLVM of ${MLOWER_LLVM_CONFIG} has no shared library. Add "
                        "-DMLOWER_STATIC=ON, or build LLVM with LLVM_BUILD_LLVM_DYLIB.")
  endif()
  # Debian's llvm-config names a link of the -dev package. A .deb must depend on the library's own.
  file(REAL_PATH ${llvm_link} llvm_libraries)
endif()

add_library(mlower_llvm INTERFACE)
target_include_directories(mlower_llvm SYSTEM INTERFACE ${llvm_headers})
target_link_libraries(mlower_llvm INTERFACE ${llvm_libraries})
