# Built models link this archive, so it is optimised and lean whatever the build type.
file(GLOB sources CONFIGURE_DEPENDS *.c command/*.c files/*.c cuda/*.c)
add_library(mlower_runtime STATIC ${sources})

# mlower passes the same flags to a cross compiler, so they do not rely on the project's settings.
set(flags -std=gnu11 -D_GNU_SOURCE -fsigned-char -fPIC -fvisibility=hidden
  -O3 -g0 -fno-lto -ffunction-sections -fdata-sections)
set(MLOWER_RUNTIME_FLAGS ${flags} PARENT_SCOPE)
target_compile_options(mlower_runtime PRIVATE ${flags})
if(MLOWER_SANITIZE)
  target_compile_options(mlower_runtime PRIVATE -O1 -g1)
endif()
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
