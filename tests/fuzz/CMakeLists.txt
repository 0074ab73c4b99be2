# Each NAME.c is a libFuzzer target, which scripts/fuzz builds as fuzz_NAME and runs from the inputs
# in seeds/NAME. Other builds only compile them.
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  if(MLOWER_SANITIZE MATCHES fuzzer-no-link)
    add_executable(fuzz_${name} ${source})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT ${source})
  endif()
  target_link_libraries(fuzz_${name} PRIVATE mlower_frontend mlower_ir mlower_runtime)
endforeach()
