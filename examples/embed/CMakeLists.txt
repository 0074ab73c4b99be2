cmake_minimum_required(VERSION 3.20)
project(classify C)

find_package(mlower REQUIRED)

# Weights usually come from elsewhere. Here the build trains its own, which takes a moment.
set(data ${PROJECT_SOURCE_DIR}/../data/digits-train.safetensors)
set(weights ${PROJECT_BINARY_DIR}/digits.safetensors)
mlower_add_executable(trainer ../models/digits.json)
add_custom_command(OUTPUT ${weights} DEPENDS trainer ${data} VERBATIM
  COMMAND trainer train --data ${data} --epochs 10 --shuffle --save ${weights})

mlower_add_library(digits ../models/digits.json WEIGHTS ${weights} SET batch=1)
add_executable(classify classify.c)
target_link_libraries(classify PRIVATE digits)
