add_executable(plant_fault plant_fault.c)
target_link_libraries(plant_fault PRIVATE mlower_passes)
add_executable(random_dims random_dims.c)
target_link_libraries(random_dims PRIVATE mlower_ir)
