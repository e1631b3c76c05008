file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(engram_onnxruntime MODULE ${sources})
target_link_libraries(engram_onnxruntime PRIVATE engram engram_options ${CMAKE_DL_LIBS})
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_writer.hpp REQUIRED)
target_include_directories(engram_onnxruntime SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
# nodelete: sessions outlive the options that loaded the plug-in, and still point into it.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(engram_onnxruntime PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(engram_onnxruntime PROPERTIES
  OUTPUT_NAME flash_engram_onnxruntime
  LINK_DEPENDS ${exports}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  INSTALL_RPATH $ORIGIN)
if(ENGRAM_PYTHON)
  set_target_properties(engram_onnxruntime PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${ENGRAM_PYTHON_PACKAGE})
endif()
