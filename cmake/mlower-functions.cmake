# mlower_add_executable(<target> <model.json> [options])
# mlower_add_library(<target> <model.json> [STATIC|SHARED] [options])    gives <target>.h
#
# options: [WEIGHTS <file or folder>...] [INFERENCE] [KEEP_OUTPUTS <name>...]
#          [DEVICE <device>] [SET <name=value>...] [PRECISION <precision>]
#          [CPU_PRECISION <precision>] [QUANTIZE <form>] [MEMORY <bytes>]
#          [CPU <name>] [ARCH <sm_XX>...] [OPTIONS <flag of `mlower build`>...]
#
# mlower writes one object file, runtime included, and CMake links or archives it. So the result is
# an ordinary target, to install, to test or to link against. Under a toolchain file, it is for that
# toolchain's processor.

cmake_policy(VERSION 3.20)

# A folder or an index stands for several files.
function(_mlower_weight_files result weights)
  set(folder "${weights}")
  if(weights MATCHES "\\.json$")
    get_filename_component(folder "${weights}" DIRECTORY)
  endif()
  set(files "")
  if(IS_DIRECTORY "${folder}")
    string(REGEX REPLACE "[][*?]" "[\\0]" folder "${folder}")
    file(GLOB files CONFIGURE_DEPENDS "${folder}/*.safetensors" "${folder}/*.index.json")
  endif()
  if(NOT IS_DIRECTORY "${weights}")
    list(APPEND files "${weights}")
  endif()
  set(${result} "${files}" PARENT_SCOPE)
endfunction()

# The options that make mlower use the project's cross compiler, as the project calls it.
function(_mlower_cross_flags result language)
  string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}-${CMAKE_SYSTEM_NAME}" system)
  string(REGEX REPLACE "^arm64-" "aarch64-" system "${system}")
  string(REGEX REPLACE "^amd64-" "x86_64-" system "${system}")
  if(NOT system MATCHES "^(aarch64|x86_64)-linux$")
    message(FATAL_ERROR "mlower builds for Linux on aarch64 or x86_64, but the toolchain file has "
      "CMAKE_SYSTEM_NAME `${CMAKE_SYSTEM_NAME}` and CMAKE_SYSTEM_PROCESSOR `${CMAKE_SYSTEM_PROCESSOR}`")
  endif()

  separate_arguments(words UNIX_COMMAND "${CMAKE_${language}_COMPILER_ARG1}")
  foreach(setting TARGET EXTERNAL_TOOLCHAIN)
    set(option "${CMAKE_${language}_COMPILE_OPTIONS_${setting}}")
    if(option AND CMAKE_${language}_COMPILER_${setting})
      list(APPEND words "${option}${CMAKE_${language}_COMPILER_${setting}}")
    endif()
  endforeach()
  if(CMAKE_SYSROOT)
    list(APPEND words "--sysroot=${CMAKE_SYSROOT}")
  endif()
  # Some toolchain files, such as Yocto's, say the same among the project's flags.
  separate_arguments(project_flags UNIX_COMMAND "${CMAKE_${language}_FLAGS}")
  list(FILTER project_flags INCLUDE REGEX "^--(sysroot|target|gcc-toolchain)=")
  list(APPEND words ${project_flags})
  list(TRANSFORM words PREPEND "--cc-flag=")
  set(${result} --target ${system}-gnu --cc "${CMAKE_${language}_COMPILER}" ${words} PARENT_SCOPE)
endfunction()

# Adds the object to `target`, with the header of a library. The rest of the arguments are options.
function(_mlower_compile target emit description)
  cmake_parse_arguments(PARSE_ARGV 3 arg "INFERENCE"
                        "DEVICE;PRECISION;CPU_PRECISION;QUANTIZE;MEMORY;CPU"
                        "WEIGHTS;KEEP_OUTPUTS;SET;ARCH;OPTIONS")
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
  if(CMAKE_CROSSCOMPILING)
    _mlower_cross_flags(flags ${language})
  endif()
  foreach(weights IN LISTS arg_WEIGHTS)
    get_filename_component(weights "${weights}" ABSOLUTE)
    list(APPEND flags --embed "${weights}")
    _mlower_weight_files(files "${weights}")
    list(APPEND inputs ${files})
  endforeach()
  if(arg_INFERENCE)
    list(APPEND flags --inference)
  endif()
  foreach(keyword KEEP_OUTPUTS DEVICE PRECISION CPU_PRECISION QUANTIZE MEMORY CPU SET ARCH)
    string(TOLOWER ${keyword} flag)
    string(REPLACE _ - flag ${flag})
    foreach(value IN LISTS arg_${keyword})
      list(APPEND flags --${flag} "${value}")
    endforeach()
  endforeach()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${target}.mlower")
  set(outputs "${folder}/${target}.o")
  if(emit STREQUAL "lib")
    list(APPEND outputs "${folder}/${target}.h")
    set(installed_headers include)
    if(CMAKE_INSTALL_INCLUDEDIR)
      set(installed_headers "${CMAKE_INSTALL_INCLUDEDIR}")
    endif()
    target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${folder}>"
                               "$<INSTALL_INTERFACE:${installed_headers}>")
    set_property(TARGET ${target} APPEND PROPERTY PUBLIC_HEADER "${folder}/${target}.h")
  endif()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
    COMMAND mlower::mlower build "${description}" --emit ${emit} -o "${folder}/${target}.o"
            ${flags} ${arg_OPTIONS}
    DEPENDS ${inputs} "$<TARGET_FILE:mlower::mlower>"
    COMMENT "Compiling the model ${target}"
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(${target} PRIVATE ${outputs})
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE ${language})
  target_link_libraries(${target} PRIVATE -pthread m ${CMAKE_DL_LIBS})
endfunction()

function(mlower_add_executable target description)
  add_executable(${target})
  _mlower_compile(${target} exe "${description}" ${ARGN})
endfunction()

function(mlower_add_library target description)
  set(type "") # BUILD_SHARED_LIBS chooses
  set(options ${ARGN})
  if(ARGC GREATER 2 AND ARGV2 MATCHES "^(STATIC|SHARED)$")
    list(POP_FRONT options type)
  endif()
  add_library(${target} ${type})
  _mlower_compile(${target} lib "${description}" ${options})
endfunction()
