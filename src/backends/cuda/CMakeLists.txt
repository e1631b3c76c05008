engram_part(backends/cuda USES mixer onnx_ops LINKS CUDA::cudart_static)
target_compile_options(engram_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${ENGRAM_CUDA_FLAGS}>")
target_compile_definitions(engram_cuda INTERFACE ENGRAM_WITH_CUDA)

# Files named sm90_*.cu use wgmma, which only Hopper has. So they are built for sm_90a alone,
# whatever CMAKE_CUDA_ARCHITECTURES says, and launched only where Target::has_wgmma().
get_target_property(sources engram_cuda SOURCES)
set(sm90_sources ${sources})
list(FILTER sm90_sources INCLUDE REGEX "/sm90_[^/]*\\.cu$")
list(REMOVE_ITEM sources ${sm90_sources})

add_library(engram_cuda_sm90 OBJECT ${sm90_sources})
set_target_properties(engram_cuda_sm90 PROPERTIES CUDA_ARCHITECTURES 90a)
target_compile_options(engram_cuda_sm90 PRIVATE ${ENGRAM_CUDA_FLAGS})
target_include_directories(engram_cuda_sm90 PRIVATE
  $<TARGET_PROPERTY:engram_cuda,INCLUDE_DIRECTORIES>)
set_property(TARGET engram_cuda PROPERTY SOURCES ${sources} $<TARGET_OBJECTS:engram_cuda_sm90>)
