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
set_source_files_properties(token_map.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
