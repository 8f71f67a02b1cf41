# An image for QEMU from a folder that `armc compile --firmware` wrote. docs/firmware.md has the steps.
cmake_minimum_required(VERSION 3.16)
set(CORE cortex-m55 CACHE STRING "The target that the model was compiled for")
set(MODEL_DIR "" CACHE PATH "The folder that --firmware wrote")

set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
if(CORE MATCHES "^cortex-m(0|0plus|3|23)$")
  set(FLOAT_ABI soft)
else()
  set(FLOAT_ABI hard)
endif()
set(CMAKE_C_FLAGS "-mthumb -mcpu=${CORE} -mfloat-abi=${FLOAT_ABI} -O2")
project(image C)

add_subdirectory("${MODEL_DIR}" model)
add_executable(image.elf start.c "${MODEL_DIR}/example/main.c")
target_link_libraries(image.elf PRIVATE model)
target_link_options(image.elf PRIVATE
  --specs=rdimon.specs -nostartfiles -Wl,--gc-sections "-T${CMAKE_CURRENT_SOURCE_DIR}/board.ld")
