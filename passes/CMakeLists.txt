file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(mlower_passes STATIC ${sources})
target_link_libraries(mlower_passes PUBLIC mlower_ir)
