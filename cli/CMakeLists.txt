find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

# The readers stand alone, so that they can be fuzzed without the library.
file(GLOB formats CONFIGURE_DEPENDS formats/*.cpp)
add_library(engram_cli_formats STATIC ${formats})
target_include_directories(engram_cli_formats PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(engram_cli_formats PUBLIC fmt::fmt nlohmann_json::nlohmann_json
                                         PRIVATE engram_options)

file(GLOB sources CONFIGURE_DEPENDS main.cpp commands/*.cpp layer/*.cpp report/*.cpp system/*.cpp)
add_executable(engram_cli ${sources})
# The command uses the public interface, and of the library's parts only the base, for its atomic
# writer and its rounding. Both have an Error and a Tensor, so no source includes the two.
target_link_libraries(engram_cli PRIVATE
  engram engram_base engram_cli_formats engram_options CLI11::CLI11)
set_target_properties(engram_cli PROPERTIES
  OUTPUT_NAME engram
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(ENGRAM_PYTHON)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/engram ${ENGRAM_PYTHON_PACKAGE}/engram SYMBOLIC)
endif()

# No speed depends on these, and optimising the headers that they use doubles the time to build.
set_source_files_properties(main.cpp commands/checkpoints.cpp commands/overlay.cpp
  PROPERTIES COMPILE_OPTIONS -O0)
