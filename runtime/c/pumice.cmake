# include() this file, then link each pipeline or module into a target:
#
#   pumice_add_pipeline(<target> <name>)
#       Uses <name>.c, which `pumice build --emit c` wrote beside this file. Needs no Python.
#   pumice_add_pipeline(<target> <name> SOURCE <file>[:<generator>] [TARGET <device target>...]
#                       [OPTIONS <key=value>...] [DEPENDS <file>...])
#       Runs `pumice build` whenever the file changes, or one that it imported or opened, or one in DEPENDS.
#       <name> is the pipeline's. The variable <name>_WEIGHTS is set to where its weights go, if they need a file.
#
# The runtime is the static library pumice_runtime. PUMICE_VULKAN_INCLUDE names the folder that holds vulkan/, and
# PUMICE_COMMAND the pumice command.
include_guard(GLOBAL)
if(POLICY CMP0116)
  cmake_policy(SET CMP0116 NEW) # Ninja takes a depfile with absolute paths.
  cmake_policy(SET CMP0119 NEW) # LANGUAGE CXX tells the compiler that a .c file is C++.
endif()

# Vulkan's headers are the same for every processor, so a cross build may take this machine's if its sysroot has none.
find_path(
  PUMICE_VULKAN_INCLUDE vulkan/vulkan_core.h
  PATHS "$ENV{PUMICE_VULKAN_INCLUDE}" "$ENV{VULKAN_SDK}/include"
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
find_path(PUMICE_VULKAN_INCLUDE vulkan/vulkan_core.h)
find_path(
  PUMICE_VULKAN_INCLUDE vulkan/vulkan_core.h
  PATHS "$ENV{XDG_DATA_HOME}/pumice/driver/include" "$ENV{HOME}/.local/share/pumice/driver/include" /usr/local/include
        /usr/include
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
if(NOT EXISTS "${PUMICE_VULKAN_INCLUDE}/vulkan/vulkan_core.h")
  message(FATAL_ERROR "The Vulkan headers were not found. Run `pumice driver install`, or set PUMICE_VULKAN_INCLUDE.")
endif()

# An application that includes pumice_vulkan.h links this, unless it has Vulkan's headers already.
add_library(pumice_vulkan_headers INTERFACE)
if(CMAKE_CROSSCOMPILING)
  # Their folder may also hold this machine's C library headers, which the cross compiler must not see.
  file(GLOB pumice_header_folders "${PUMICE_VULKAN_INCLUDE}/vulkan" "${PUMICE_VULKAN_INCLUDE}/vk_video")
  file(COPY ${pumice_header_folders} DESTINATION "${CMAKE_CURRENT_BINARY_DIR}/pumice_include" FOLLOW_SYMLINK_CHAIN)
  target_include_directories(pumice_vulkan_headers SYSTEM INTERFACE "${CMAKE_CURRENT_BINARY_DIR}/pumice_include")
else()
  target_include_directories(pumice_vulkan_headers SYSTEM INTERFACE "${PUMICE_VULKAN_INCLUDE}")
endif()

# A project that has enabled only C++ may have no C compiler, so there the sources are compiled as C++.
function(_pumice_add_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  if(CMAKE_C_COMPILER_LOADED)
    target_compile_features(${target} PRIVATE c_std_99)
  else()
    target_compile_features(${target} PRIVATE cxx_std_11)
    set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES LANGUAGE CXX)
  endif()
endfunction()

file(GLOB pumice_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/pumice_*.c")
add_library(pumice_runtime STATIC)
_pumice_add_sources(pumice_runtime ${pumice_sources})
target_include_directories(pumice_runtime PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
target_link_libraries(pumice_runtime PRIVATE $<BUILD_INTERFACE:pumice_vulkan_headers> ${CMAKE_DL_LIBS})
set_target_properties(pumice_runtime PROPERTIES POSITION_INDEPENDENT_CODE ON PUMICE_FOLDER "${CMAKE_CURRENT_LIST_DIR}")

function(pumice_add_pipeline target name)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "SOURCE" "TARGET;OPTIONS;DEPENDS")
  get_target_property(folder pumice_runtime PUMICE_FOLDER)
  if(given_SOURCE)
    find_program(PUMICE_COMMAND pumice REQUIRED NO_CMAKE_FIND_ROOT_PATH)
    set(folder "${CMAKE_CURRENT_BINARY_DIR}/pumice/${target}/${name}")
    list(TRANSFORM given_TARGET PREPEND "--target=")
    string(REGEX REPLACE ":[A-Za-z_][A-Za-z0-9_]*$" "" file "${given_SOURCE}")
    if(CMAKE_VERSION VERSION_LESS 3.21)
      # Not every generator of these versions reads a depfile, so the step runs in every build.
      add_custom_command(OUTPUT "${folder}/always" COMMAND "${CMAKE_COMMAND}" -E true COMMENT "")
      set_source_files_properties("${folder}/always" PROPERTIES SYMBOLIC ON)
      set(other_inputs DEPENDS "${folder}/always")
    else()
      set(other_inputs DEPFILE "${folder}/${name}.d")
    endif()
    add_custom_command(
      OUTPUT "${folder}/${name}.c" "${folder}/${name}.h"
      COMMAND ${PUMICE_COMMAND} build "${given_SOURCE}" ${given_OPTIONS} ${given_TARGET} --emit c -o "${folder}"
              --depfile "${folder}/${name}.d" --depfile-target "${folder}/${name}.c"
      DEPENDS "${file}" ${given_DEPENDS} ${other_inputs}
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
      VERBATIM)
    target_include_directories(${target} PUBLIC "${folder}")
  endif()
  _pumice_add_sources(${target} "${folder}/${name}.c")
  target_sources(${target} PRIVATE "${folder}/${name}.h")
  set(${name}_WEIGHTS "${folder}/${name}.weights" PARENT_SCOPE)
  # The plain and the keyword forms of target_link_libraries can't be mixed, and the caller may use either.
  set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES pumice_runtime)
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES pumice_runtime)
endfunction()
