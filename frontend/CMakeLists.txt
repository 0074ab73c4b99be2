file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
file(GLOB texts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.txt ops/*.torch layers/*.torch)
list(REMOVE_ITEM texts CMakeLists.txt)

# The table of frontend/embedded.h.
foreach(text IN LISTS texts)
  string(MAKE_C_IDENTIFIER ${text} name)
  string(APPEND definitions "EMBED(${name}, CONTENTS_OF(\"${CMAKE_CURRENT_SOURCE_DIR}/${text}\"));\n")
  string(APPEND rows "    {\"${text}\", ${name}},\n")
endforeach()
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.c)
configure_file(embedded.c.in ${embedded} @ONLY)
list(TRANSFORM texts PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(SOURCE ${embedded} PROPERTY OBJECT_DEPENDS ${texts})

add_library(mlower_frontend STATIC ${sources} ${embedded})
target_include_directories(mlower_frontend SYSTEM PRIVATE ${MLOWER_CJSON_HEADERS})
target_link_libraries(mlower_frontend PUBLIC mlower_ir PRIVATE mlower_cjson)
