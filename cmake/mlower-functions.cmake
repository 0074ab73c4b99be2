# mlower_add_executable(<target> <model.json> [options])
# mlower_add_library(<target> <model.json> [STATIC|SHARED] [options])    gives <target>.h
#
# options: [WEIGHTS <file>] [DEVICE <device>] [SET <name=value>...] [PRECISION <precision>]
#          [CPU <name>] [ARCH <sm_XX>...] [OPTIONS <flag of `mlower build`>...]
#
# mlower writes one object file, runtime included, and CMake links or archives it. So the result is
# an ordinary target, to install, to test or to link against.

cmake_policy(VERSION 3.20)

# Adds the object to `target`, with the header of a library. The rest of the arguments are options.
function(_mlower_compile target emit description)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "WEIGHTS;DEVICE;PRECISION;CPU" "SET;ARCH;OPTIONS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "mlower: `${target}` has unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  if(DEFINED arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "mlower: `${target}` lacks a value for ${arg_KEYWORDS_MISSING_VALUES}")
  endif()
  if(CMAKE_C_COMPILER_LOADED)
    set(language C)
  elseif(CMAKE_CXX_COMPILER_LOADED)
    set(language CXX)
  else()
    message(FATAL_ERROR "mlower: to link `${target}`, the project must enable C or CXX")
  endif()

  get_filename_component(description "${description}" ABSOLUTE)
  set(inputs "${description}")
  set(flags "")
  if(DEFINED arg_WEIGHTS)
    get_filename_component(weights "${arg_WEIGHTS}" ABSOLUTE)
    list(APPEND inputs "${weights}")
    list(APPEND flags --embed "${weights}")
  endif()
  foreach(keyword DEVICE PRECISION CPU SET ARCH)
    string(TOLOWER ${keyword} flag)
    foreach(value IN LISTS arg_${keyword})
      list(APPEND flags --${flag} "${value}")
    endforeach()
  endforeach()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${target}.mlower")
  set(outputs "${folder}/${target}.o")
  if(emit STREQUAL "lib")
    list(APPEND outputs "${folder}/${target}.h")
    target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${folder}>")
  endif()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
    COMMAND mlower::mlower build "${description}" --emit ${emit} -o "${folder}/${target}.o"
            ${flags} ${arg_OPTIONS}
    DEPENDS ${inputs} "$<TARGET_FILE:mlower::mlower>"
    COMMENT "Compiling the model ${target}"
    VERBATIM)
  target_sources(${target} PRIVATE ${outputs})
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE ${language})
  target_link_libraries(${target} PRIVATE -pthread m ${CMAKE_DL_LIBS})
endfunction()

function(mlower_add_executable target description)
  add_executable(${target})
  _mlower_compile(${target} exe "${description}" ${ARGN})
endfunction()

function(mlower_add_library target description)
  set(type STATIC)
  set(options ${ARGN})
  if(ARGC GREATER 2 AND ARGV2 MATCHES "^(STATIC|SHARED)$")
    list(POP_FRONT options type)
  endif()
  add_library(${target} ${type})
  _mlower_compile(${target} lib "${description}" ${options})
endfunction()
