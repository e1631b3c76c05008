engram_part(formats USES base)

# Lets the encoders' branches become vector selections. It changes no result.
target_compile_options(engram_formats PRIVATE -fno-trapping-math)

# Beside the link to this folder, and so on the include path of the parts that use it.
set(generated ${PROJECT_BINARY_DIR}/parts/formats)

file(GLOB files CONFIGURE_DEPENDS encodings/*-inl.hpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
include(list_encodings.cmake)

# GGUF's IQ1, IQ2 and IQ3 types index ggml's codebooks, which the `gguf` package has. Without it the
# generated file is empty, and the library says so when it meets such a type.
set(ENGRAM_GGUF_CODEBOOKS AUTO CACHE STRING
  "Read GGUF's IQ1, IQ2 and IQ3 types: ON, OFF, or AUTO if gguf is found")

set(codebooks "")
if(ENGRAM_GGUF_CODEBOOKS)
  find_package(Python QUIET COMPONENTS Interpreter)
  set(generator ${PROJECT_SOURCE_DIR}/cmake/gguf_codebooks.py)
  set(licence ${CMAKE_CURRENT_BINARY_DIR}/gguf/LICENSE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator})
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/gguf)
  execute_process(COMMAND "${Python_EXECUTABLE}" ${generator} ${licence}
    RESULT_VARIABLE failed OUTPUT_VARIABLE printed ERROR_VARIABLE cause
    ERROR_STRIP_TRAILING_WHITESPACE)

  string(REGEX REPLACE ".*\n" "" cause "${cause}")  # a traceback's last line
  if(NOT Python_EXECUTABLE)
    set(cause "no Python")
  endif()
  set(advice "ggml's codebooks were not found (${cause}): pip install \"gguf==0.19.*\"")
  if(NOT failed)
    set(codebooks "${printed}")
    set_target_properties(engram_formats PROPERTIES GGUF_LICENCE ${licence})
  elseif(ENGRAM_GGUF_CODEBOOKS STREQUAL AUTO)
    message(STATUS "Building without GGUF's IQ1, IQ2 and IQ3 types. ${advice}")
  else()
    message(FATAL_ERROR "${advice}")
  endif()
endif()
file(CONFIGURE OUTPUT gguf/codebooks.inc CONTENT "@codebooks@" @ONLY)
set_source_files_properties(registry.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
