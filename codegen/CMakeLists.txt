find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c cpu/*.c cuda/*.c)
add_library(mlower_codegen STATIC ${sources})
target_link_libraries(mlower_codegen PUBLIC mlower_ir mlower_runtime mlower_llvm Threads::Threads ${CMAKE_DL_LIBS})

set(folder ${CMAKE_CURRENT_SOURCE_DIR}/cuda)
set_source_files_properties(cuda/prelude.c PROPERTIES
  OBJECT_DEPENDS "${folder}/prelude.cuh;${folder}/matmul.cuh;${folder}/attention_tiles.cuh;${folder}/attention.cuh"
  COMPILE_DEFINITIONS MLOWER_CUDA_FOLDER="${folder}")

# The runtime, as source and as an archive. OBJECT_DEPENDS takes no generator expression, hence the copy.
file(GLOB_RECURSE runtime CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/runtime/*.[ch] ${PROJECT_SOURCE_DIR}/runtime/*.def)
embed_files(mlower_codegen runtime_files ${PROJECT_SOURCE_DIR} ${runtime})
set(archive ${CMAKE_CURRENT_BINARY_DIR}/runtime.a)
add_custom_command(OUTPUT ${archive} DEPENDS mlower_runtime VERBATIM
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:mlower_runtime> ${archive})
target_sources(mlower_codegen PRIVATE ${archive})
list(JOIN MLOWER_RUNTIME_FLAGS "\",\"" flags)
set_property(SOURCE runtime_archive.c PROPERTY OBJECT_DEPENDS ${archive})
set_property(SOURCE runtime_archive.c PROPERTY COMPILE_DEFINITIONS
  MLOWER_RUNTIME_ARCHIVE="${archive}" MLOWER_RUNTIME_FLAGS="${flags}" MLOWER_VERSION="${PROJECT_VERSION}")

set_property(SOURCE cpu/target.c PROPERTY COMPILE_DEFINITIONS ${MLOWER_LLVM_TARGETS})
# A sanitized model is linked as mlower itself is.
separate_arguments(flags UNIX_COMMAND "-fsanitize=${MLOWER_SANITIZE} ${CMAKE_EXE_LINKER_FLAGS}")
list(JOIN flags "\",\"" flags)
set_property(SOURCE link.c PROPERTY COMPILE_DEFINITIONS
  MLOWER_SANITIZE="${MLOWER_SANITIZE}" MLOWER_SANITIZED_LINK_FLAGS="${flags}")
if(MLOWER_SANITIZE)
  set_property(SOURCE toolchain.c PROPERTY COMPILE_DEFINITIONS
    MLOWER_SANITIZING_COMPILER="${CMAKE_C_COMPILER}")
endif()
