engram_part(c_api USES layer registry checkpoint)
target_compile_definitions(engram_c_api PRIVATE ENGRAM_VERSION="${PROJECT_VERSION}")

add_library(engram SHARED $<TARGET_OBJECTS:engram_c_api>)
add_library(FlashEngram::engram ALIAS engram)
target_link_libraries(engram PRIVATE engram_c_api)
target_include_directories(engram INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
# nodelete: the pool's threads run until the process ends, so the code must stay mapped.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(engram PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(engram PROPERTIES
  OUTPUT_NAME flash_engram
  SOVERSION 0
  LINK_DEPENDS ${exports}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
