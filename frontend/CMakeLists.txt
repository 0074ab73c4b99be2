file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
file(GLOB texts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.txt ops/*.torch layers/*.torch)
list(REMOVE_ITEM texts CMakeLists.txt)

add_library(mlower_frontend STATIC ${sources})
embed_files(mlower_frontend library_files ${CMAKE_CURRENT_SOURCE_DIR} ${texts})
target_include_directories(mlower_frontend SYSTEM PRIVATE ${MLOWER_CJSON_HEADERS})
target_link_libraries(mlower_frontend PUBLIC mlower_ir PRIVATE mlower_cjson)
