engram_part(backends/cuda USES interface LINKS CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_options(engram_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${ENGRAM_CUDA_FLAGS}>")
target_compile_definitions(engram_cuda INTERFACE ENGRAM_WITH_CUDA)

# Their instructions exist on Hopper alone, and they are launched nowhere else.
set_source_files_properties(gemm/sm90_gemm.cu gemm/sm90_fp8_weight_gemm.cu PROPERTIES
  COMPILE_OPTIONS "--generate-code=arch=compute_90a,code=sm_90a")
