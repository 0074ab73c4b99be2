# Checks for cJSON, which targets link as `cjson`. Distributions ship it as a shared library alone,
# so the static build compiles it from its source.

find_path(MLOWER_CJSON_HEADERS cjson/cJSON.h)
if(NOT MLOWER_CJSON_HEADERS)
  message(FATAL_ERROR "cJSON is needed. Install libcjson-dev.")
endif()

if(MLOWER_STATIC)
  set(MLOWER_CJSON_SOURCE "" CACHE PATH "The folder of cJSON.c, for MLOWER_STATIC")
  if(NOT EXISTS "${MLOWER_CJSON_SOURCE}/cJSON.c")
    message(FATAL_ERROR "Set MLOWER_CJSON_SOURCE to the folder of cJSON.c, or run scripts/package.")
  endif()
  add_library(cjson STATIC ${MLOWER_CJSON_SOURCE}/cJSON.c)
  target_compile_options(cjson PRIVATE -w)
endif()
