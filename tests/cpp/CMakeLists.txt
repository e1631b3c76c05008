find_package(GTest REQUIRED)

# engram_test(<name> <libraries>...): one program from the sources in the folder <name>.
function(engram_test name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(test_${name} ${sources})
  target_link_libraries(test_${name} PRIVATE engram_options GTest::gtest_main ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
endfunction()
engram_test(table engram_table)
engram_test(cpu engram_cpu engram_reference)
engram_test(ops engram engram_ops GTest::gmock)

engram_test(core engram_core)
engram_test(api engram)

# These two need what the backend was built with, where it was.
get_target_property(wgpu_dir engram_webgpu WGPU_DIR)
if(wgpu_dir)
  find_package(nlohmann_json REQUIRED)
  add_executable(webgpu_shaders webgpu_shaders/main.cpp)
  target_link_libraries(webgpu_shaders PRIVATE
    engram_options engram_webgpu nlohmann_json::nlohmann_json)

  find_library(WGPU_LIBRARY NAMES wgpu_native-release wgpu_native HINTS ${wgpu_dir} REQUIRED)
  engram_test(webgpu engram ${WGPU_LIBRARY})
  target_include_directories(test_webgpu SYSTEM PRIVATE ${wgpu_dir})
endif()
