engram_part(backends/cuda USES interface LINKS CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_options(engram_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${ENGRAM_CUDA_FLAGS}>")
target_compile_definitions(engram_cuda INTERFACE ENGRAM_WITH_CUDA)
