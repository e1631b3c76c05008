find_package(GTest REQUIRED)

# engram_test(<folder> <libraries>...): one program from the C++ sources in the folder.
function(engram_test folder)
  get_filename_component(name ${folder} NAME)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(test_${name} ${sources})
  target_link_libraries(test_${name} PRIVATE engram_options GTest::gtest_main ${ARGN})
  add_test(NAME ${name} COMMAND test_${name})
endfunction()
engram_test(formats engram_formats)
engram_test(description engram_description)
engram_test(device engram_reference)
engram_test(table engram_table)
engram_test(backends/cpu engram_cpu engram_reference)
engram_test(onnx_ops engram engram_onnx_ops GTest::gmock)

engram_test(base engram_base)
engram_test(c_api engram)

# These two need what the backend was built with, where it was.
get_target_property(wgpu_dir engram_webgpu WGPU_DIR)
if(wgpu_dir)
  find_package(nlohmann_json REQUIRED)
  add_executable(webgpu_shaders backends/webgpu/print_shaders/main.cpp)
  target_link_libraries(webgpu_shaders PRIVATE
    engram_options engram_webgpu nlohmann_json::nlohmann_json)

  find_library(WGPU_LIBRARY NAMES wgpu_native-release wgpu_native HINTS ${wgpu_dir} REQUIRED)
  engram_test(backends/webgpu engram ${WGPU_LIBRARY})
  target_include_directories(test_webgpu SYSTEM PRIVATE ${wgpu_dir})
endif()
