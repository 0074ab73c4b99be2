# Checks for cJSON, which targets link as `cjson`. Distributions ship it as a shared library alone,
# so to link it in, the build must be given its source.

find_path(MLOWER_CJSON_HEADERS cjson/cJSON.h)
if(NOT MLOWER_CJSON_HEADERS)
  message(FATAL_ERROR "cJSON is needed. Install libcjson-dev.")
endif()

set(MLOWER_CJSON_SOURCE "" CACHE PATH "The folder of cJSON.c, to link cJSON in")
if(MLOWER_CJSON_SOURCE)
  add_library(cjson STATIC ${MLOWER_CJSON_SOURCE}/cJSON.c)
  target_compile_options(cjson PRIVATE -w)
endif()
