# With Pumice's environment active:  cmake -S . -B build && cmake --build build && build/frame_example
cmake_minimum_required(VERSION 3.18)
project(frame_example C)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c "import pumice; print(pumice.aot.runtime_directory(), end='')"
  OUTPUT_VARIABLE pumice_runtime_folder)
include("${pumice_runtime_folder}/pumice.cmake")
find_library(VULKAN_LOADER NAMES vulkan vulkan-1 HINTS "${PUMICE_VULKAN_INCLUDE}/../lib" REQUIRED)

add_executable(frame_example main.c engine.c)
target_link_libraries(frame_example PRIVATE pumice_vulkan_headers "${VULKAN_LOADER}")
pumice_add_pipeline(frame_example smear SOURCE smear.pum TARGET nvidia-hopper portable)
