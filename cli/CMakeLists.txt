file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(mlower ${sources})
add_executable(mlower::mlower ALIAS mlower)
target_compile_definitions(mlower PRIVATE
  MLOWER_VERSION="${PROJECT_VERSION}")
target_link_libraries(mlower PRIVATE mlower_codegen mlower_passes $<TARGET_NAME_IF_EXISTS:mlower_frontend>)
target_link_options(mlower PRIVATE -rdynamic LINKER:--unresolved-symbols=ignore-all)
