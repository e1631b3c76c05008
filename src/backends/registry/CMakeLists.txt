engram_part(backends/registry USES reference cpu webgpu)
if(ENGRAM_CUDA)
  target_link_libraries(engram_registry PRIVATE engram_cuda)
endif()
