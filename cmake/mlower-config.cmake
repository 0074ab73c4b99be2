# find_package(mlower): the compiler as mlower::mlower, and the functions of mlower-functions.cmake.

if(CMAKE_VERSION VERSION_LESS 3.20)
  set(mlower_FOUND FALSE)
  set(mlower_NOT_FOUND_MESSAGE "mlower needs CMake 3.20 or later")
  return()
endif()

foreach(_mlower_component IN LISTS mlower_FIND_COMPONENTS)
  if(mlower_FIND_REQUIRED_${_mlower_component})
    set(mlower_FOUND FALSE)
    set(mlower_NOT_FOUND_MESSAGE "mlower has no components, and so no `${_mlower_component}`")
    return()
  endif()
endforeach()

if(NOT TARGET mlower::mlower)
  get_filename_component(mlower_EXECUTABLE "${CMAKE_CURRENT_LIST_DIR}/../../../bin/mlower" ABSOLUTE)
  add_executable(mlower::mlower IMPORTED)
  set_target_properties(mlower::mlower PROPERTIES IMPORTED_LOCATION "${mlower_EXECUTABLE}")
endif()

include("${CMAKE_CURRENT_LIST_DIR}/mlower-functions.cmake")
