# It loads kernels with LLVM's JIT, which the static build leaves out.
if(NOT MLOWER_STATIC)
  add_executable(check_kernels bench.c gpu.c interpret.c main.c operations.c random_kernels.c)
  target_link_libraries(check_kernels PRIVATE mlower_codegen)
endif()
