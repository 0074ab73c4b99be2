file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(mlower_ir STATIC ${sources})
target_link_libraries(mlower_ir PUBLIC m)
