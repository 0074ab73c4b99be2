add_executable(check_pool check_pool.c)
target_link_libraries(check_pool PRIVATE mlower_runtime)
add_library(failing_writes MODULE failing_writes.c)
set_target_properties(failing_writes PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_link_libraries(failing_writes PRIVATE ${CMAKE_DL_LIBS})

add_executable(count_cpus count_cpus.c)
target_link_libraries(count_cpus PRIVATE mlower_runtime)
target_link_options(count_cpus PRIVATE LINKER:--wrap=fopen,--wrap=sched_getaffinity)
