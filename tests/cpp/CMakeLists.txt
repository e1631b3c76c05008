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
