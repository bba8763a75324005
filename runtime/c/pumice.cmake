# include() this file, then link each pipeline into a target:
#
#   pumice_add_pipeline(<target> <name>)
#       Uses <name>.c, which `pumice build --emit c` wrote beside this file. Needs no Python.
#   pumice_add_pipeline(<target> <name> SOURCE <file>[:<generator>] [TARGET <device target>] [OPTIONS <key=value>...])
#       Runs `pumice build` whenever the file changes. <name> is the pipeline's.
#
# The runtime is the static library pumice_runtime. PUMICE_VULKAN_INCLUDE names the folder that holds vulkan/, and
# PUMICE_COMMAND the pumice command.
include_guard(GLOBAL)

find_path(
  PUMICE_VULKAN_INCLUDE vulkan/vulkan_core.h
  HINTS "$ENV{PUMICE_VULKAN_INCLUDE}" "$ENV{VULKAN_SDK}/include"
  PATHS "$ENV{XDG_DATA_HOME}/pumice/driver/include" "$ENV{HOME}/.local/share/pumice/driver/include")
if(NOT PUMICE_VULKAN_INCLUDE)
  message(FATAL_ERROR "The Vulkan headers were not found. Run `pumice driver install`, or set PUMICE_VULKAN_INCLUDE.")
endif()

file(GLOB pumice_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/pumice_*.c")
add_library(pumice_runtime STATIC ${pumice_sources})
target_compile_features(pumice_runtime PUBLIC c_std_99)
target_include_directories(pumice_runtime PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
target_include_directories(pumice_runtime SYSTEM PRIVATE "${PUMICE_VULKAN_INCLUDE}")
target_link_libraries(pumice_runtime PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(pumice_runtime PROPERTIES POSITION_INDEPENDENT_CODE ON PUMICE_FOLDER "${CMAKE_CURRENT_LIST_DIR}")

function(pumice_add_pipeline target name)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "SOURCE;TARGET" "OPTIONS")
  get_target_property(folder pumice_runtime PUMICE_FOLDER)
  if(given_SOURCE)
    find_program(PUMICE_COMMAND pumice REQUIRED)
    if(NOT given_TARGET)
      set(given_TARGET portable)
    endif()
    set(folder "${CMAKE_CURRENT_BINARY_DIR}/pumice/${target}/${name}")
    string(REGEX REPLACE ":[A-Za-z_][A-Za-z0-9_]*$" "" file "${given_SOURCE}")
    add_custom_command(
      OUTPUT "${folder}/${name}.c" "${folder}/${name}.h"
      COMMAND ${PUMICE_COMMAND} build "${given_SOURCE}" ${given_OPTIONS} --target "${given_TARGET}" --emit c -o "${folder}"
      DEPENDS "${file}"
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
      VERBATIM)
    target_include_directories(${target} PUBLIC "${folder}")
  endif()
  target_sources(${target} PRIVATE "${folder}/${name}.c" "${folder}/${name}.h")
  # The plain and the keyword forms of target_link_libraries can't be mixed, and the caller may use either.
  set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES pumice_runtime)
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES pumice_runtime)
endfunction()
