# The backend needs only webgpu.h to build, which the `wgpu` wheel ships; wgpu-native itself is
# loaded at run time. Without the header, the library says so when the device is asked for.
set(ENGRAM_WEBGPU AUTO CACHE STRING "Build the WebGPU backend: ON, OFF, or AUTO if wgpu is found")
set(ENGRAM_WGPU_DIR "" CACHE PATH "A folder with webgpu.h and wgpu.h, in place of the wgpu wheel's")

set(wgpu_dir ${ENGRAM_WGPU_DIR})
if(ENGRAM_WEBGPU AND NOT wgpu_dir)
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m; d = m.distribution('wgpu')
if d.version.startswith('0.33.'): print(d.locate_file('wgpu/resources'), end='')"
    OUTPUT_VARIABLE wgpu_dir ERROR_QUIET)
endif()

engram_part(backends/webgpu USES mixer onnx_ops)

if(NOT ENGRAM_WEBGPU OR NOT EXISTS "${wgpu_dir}/wgpu.h")
  set(advice "webgpu.h was not found: pip install \"wgpu==0.33.*\", or set ENGRAM_WGPU_DIR")
  if(ENGRAM_WEBGPU STREQUAL AUTO)
    message(STATUS "Building without WebGPU. ${advice}")
  elseif(ENGRAM_WEBGPU)
    message(FATAL_ERROR ${advice})
  endif()
  set_target_properties(engram_webgpu PROPERTIES SOURCES absent.cpp)
  return()
endif()
set_source_files_properties(absent.cpp PROPERTIES HEADER_FILE_ONLY ON)
set_target_properties(engram_webgpu PROPERTIES WGPU_DIR ${wgpu_dir})
# A copy has the same path for every Python, so a compiler cache serves every wheel's build.
file(COPY ${wgpu_dir}/webgpu.h ${wgpu_dir}/wgpu.h DESTINATION ${CMAKE_CURRENT_BINARY_DIR}/wgpu)
target_include_directories(engram_webgpu SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/wgpu)

# pip builds in a temporary folder, from which nothing may be loaded later.
if(NOT SKBUILD)
  set_source_files_properties(library.cpp PROPERTIES
    COMPILE_DEFINITIONS ENGRAM_WGPU_DIR="${wgpu_dir}")
endif()

file(GLOB_RECURSE shaders RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shaders CONFIGURE_DEPENDS *.wgsl)
set(entries "")
foreach(shader IN LISTS shaders)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS shaders/${shader})
  file(READ shaders/${shader} text)
  string(REPLACE .wgsl "" name ${shader})
  string(APPEND entries "{\"${name}\", R\"wgsl(${text})wgsl\"},\n")
endforeach()
file(CONFIGURE OUTPUT shader_files.inc CONTENT "@entries@" @ONLY)
target_include_directories(engram_webgpu PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
