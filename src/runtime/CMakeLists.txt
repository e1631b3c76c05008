find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

engram_part(runtime USES table reference cpu webgpu)
target_include_directories(engram_runtime SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
if(ENGRAM_CUDA)
  target_link_libraries(engram_runtime PRIVATE engram_cuda)
endif()
