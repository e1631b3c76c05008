cmake_minimum_required(VERSION 3.22)
project(FlashEngram VERSION 0.1.0 LANGUAGES C CXX)

option(ENGRAM_TESTS "Build the C++ tests and examples" OFF)
option(ENGRAM_PYTHON "Build the Python package" OFF)
option(ENGRAM_WERROR "Treat warnings as errors" OFF)
set(ENGRAM_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(ENGRAM_SANITIZE)
  set(sanitize -fsanitize=${ENGRAM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitize}>")
  add_link_options(${sanitize})
endif()

# What every target of this project compiles with.
add_library(engram_options INTERFACE)
target_compile_options(engram_options INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  $<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<BOOL:${ENGRAM_WERROR}>>:-Werror>)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)

include(cmake/Cuda.cmake)
include(cmake/Parts.cmake)
add_subdirectory(src)
if(ENGRAM_PYTHON)
  add_subdirectory(bindings/python)
endif()
add_subdirectory(bindings/onnxruntime)
add_subdirectory(cli)
include(cmake/Install.cmake)

if(ENGRAM_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(tests/fuzz)
  add_subdirectory(bench/native)
endif()
