# oneDNN is a peer in the benchmark. Its own CMake package would ask for OpenCL's headers too.
find_library(DNNL_LIBRARY dnnl)
find_package(OpenMP COMPONENTS CXX)
if(DNNL_LIBRARY AND OpenMP_FOUND AND NOT ENGRAM_SANITIZE)
  add_library(onednn_projection SHARED onednn_projection.cpp)
  target_link_libraries(onednn_projection PRIVATE engram_options ${DNNL_LIBRARY} OpenMP::OpenMP_CXX)
  set_target_properties(onednn_projection PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
