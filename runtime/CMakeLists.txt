# Built models link this archive, so it is optimised and lean whatever the build type.
file(GLOB sources CONFIGURE_DEPENDS *.c command/*.c files/*.c cuda/*.c)
add_library(mlower_runtime STATIC ${sources})
set_target_properties(mlower_runtime PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
set(debug_level -g0)
if(MLOWER_SANITIZE)
  set(debug_level -g1)
endif()
target_compile_options(mlower_runtime PRIVATE
  -O3 ${debug_level} -fno-lto -ffunction-sections -fdata-sections)
target_compile_definitions(mlower_runtime PRIVATE MLRT_VERSION="${PROJECT_VERSION}")
find_package(Threads REQUIRED)
target_link_libraries(mlower_runtime PUBLIC Threads::Threads m ${CMAKE_DL_LIBS})

# Models compile this file as they link. Here it only meets the warnings and the linter.
if(MLOWER_TESTS)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(MPI_C_FOUND)
  add_library(mlower_transport OBJECT mpi/transport.c)
  target_link_libraries(mlower_transport PRIVATE MPI::MPI_C)
endif()
