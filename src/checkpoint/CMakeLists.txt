find_package(nlohmann_json REQUIRED)
find_package(ICU REQUIRED COMPONENTS uc)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)

engram_part(checkpoint USES description LINKS nlohmann_json::nlohmann_json)
target_include_directories(engram_checkpoint SYSTEM PRIVATE
  ${PROTOZERO_INCLUDE_DIR} ${ICU_INCLUDE_DIRS})

# ICU runs only here, to write the tables of the token map. The program is never sanitized: a
# sanitizer's runtime may need more of its surroundings than a build gives it.
add_executable(engram_unicode_folds ${PROJECT_SOURCE_DIR}/cmake/unicode_folds.cpp)
target_link_libraries(engram_unicode_folds PRIVATE engram_options fmt::fmt ICU::uc)
set_target_properties(engram_unicode_folds PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")
add_custom_command(OUTPUT unicode_folds.inc
  COMMAND engram_unicode_folds unicode_folds.inc DEPENDS engram_unicode_folds)
target_sources(engram_checkpoint PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/unicode_folds.inc)

# Lets the encoders' branches become vector selections. It changes no result.
set_source_files_properties(write/quantize.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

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
    set_target_properties(engram_checkpoint PROPERTIES GGUF_LICENCE ${licence})
  elseif(ENGRAM_GGUF_CODEBOOKS STREQUAL AUTO)
    message(STATUS "Building without GGUF's IQ1, IQ2 and IQ3 types. ${advice}")
  else()
    message(FATAL_ERROR "${advice}")
  endif()
endif()
file(CONFIGURE OUTPUT gguf/codebooks.inc CONTENT "@codebooks@" @ONLY)
set_source_files_properties(gguf_types.cpp token_map.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
