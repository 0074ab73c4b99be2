file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
file(GLOB texts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.txt ops/*.torch layers/*.torch)
list(REMOVE_ITEM texts CMakeLists.txt)

set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.c)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} "-DFILES=${texts}" "-DOUTPUT=${embedded}" -P embed.cmake
  DEPENDS embed.cmake ${texts}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMENT "Embedding the built-in operations and layers"
  VERBATIM)

add_library(mlower_frontend STATIC ${sources} ${embedded})
target_include_directories(mlower_frontend SYSTEM PRIVATE ${MLOWER_CJSON_HEADERS})
target_link_libraries(mlower_frontend PUBLIC mlower_ir PRIVATE cjson)
