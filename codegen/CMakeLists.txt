include(${PROJECT_SOURCE_DIR}/cmake/llvm.cmake)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.c cpu/*.c cuda/*.c)
add_library(mlower_codegen STATIC ${sources})
target_link_libraries(mlower_codegen PUBLIC mlower_ir mlower_llvm Threads::Threads ${CMAKE_DL_LIBS})
