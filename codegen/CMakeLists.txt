find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c cpu/*.c cuda/*.c)
add_library(mlower_codegen STATIC ${sources})
target_link_libraries(mlower_codegen PUBLIC mlower_ir mlower_runtime mlower_llvm Threads::Threads ${CMAKE_DL_LIBS})

set(folder ${CMAKE_CURRENT_SOURCE_DIR}/cuda)
set_source_files_properties(cuda/prelude.c PROPERTIES
  OBJECT_DEPENDS "${folder}/prelude.cuh;${folder}/matmul.cuh;${folder}/attention_tiles.cuh;${folder}/attention.cuh"
  COMPILE_DEFINITIONS MLOWER_CUDA_FOLDER="${folder}")

# link.c holds the runtime's archive. OBJECT_DEPENDS takes no generator expression, hence the copy.
set(archive ${CMAKE_CURRENT_BINARY_DIR}/runtime.a)
add_custom_command(OUTPUT ${archive} DEPENDS mlower_runtime VERBATIM
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:mlower_runtime> ${archive})
target_sources(mlower_codegen PRIVATE ${archive})
set(runtime ${PROJECT_SOURCE_DIR}/runtime)
set_property(SOURCE link.c PROPERTY OBJECT_DEPENDS
  ${archive} ${runtime}/transport.h ${runtime}/mpi/transport.c)
set_property(SOURCE link.c PROPERTY COMPILE_DEFINITIONS
  MLOWER_RUNTIME_ARCHIVE="${archive}" MLOWER_RUNTIME_FOLDER="${runtime}")
if(MLOWER_SANITIZE)
  set_property(SOURCE link.c APPEND PROPERTY COMPILE_DEFINITIONS
    MLOWER_SANITIZE="${MLOWER_SANITIZE}" MLOWER_SANITIZING_COMPILER="${CMAKE_C_COMPILER}")
endif()
