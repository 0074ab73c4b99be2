# Finds cJSON, and defines the target mlower_cjson. Distributions ship it as a shared library alone,
# so to link it in, the build must be given its source.

find_path(MLOWER_CJSON_HEADERS cjson/cJSON.h)
set(MLOWER_CJSON_SOURCE "" CACHE PATH "The folder of cJSON.c, to link cJSON in")
if(NOT MLOWER_CJSON_SOURCE)
  find_library(MLOWER_CJSON_LIBRARY cjson)
endif()
if(NOT MLOWER_CJSON_HEADERS OR NOT (MLOWER_CJSON_SOURCE OR MLOWER_CJSON_LIBRARY))
  message(FATAL_ERROR "cJSON is needed. Install libcjson-dev, or add its prefix to CMAKE_PREFIX_PATH.")
endif()

if(MLOWER_CJSON_SOURCE)
  add_library(mlower_cjson STATIC ${MLOWER_CJSON_SOURCE}/cJSON.c)
  target_compile_options(mlower_cjson PRIVATE -w)
else()
  add_library(mlower_cjson INTERFACE)
  target_link_libraries(mlower_cjson INTERFACE ${MLOWER_CJSON_LIBRARY})
endif()
target_include_directories(mlower_cjson SYSTEM INTERFACE ${MLOWER_CJSON_HEADERS})
