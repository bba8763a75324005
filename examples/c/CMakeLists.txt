# With Pumice's environment active:  cmake -S . -B build && cmake --build build && build/blur_example
cmake_minimum_required(VERSION 3.18)
project(blur_example C)

find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python3_EXECUTABLE}" -c "import pumice; print(pumice.aot.runtime_directory(), end='')"
  OUTPUT_VARIABLE pumice_runtime_folder)
include("${pumice_runtime_folder}/pumice.cmake")

add_executable(blur_example main.c)
pumice_add_pipeline(blur_example blur SOURCE blur.pum TARGET portable)
