add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE FlashEngram::engram engram_options)

set(checkpoint ${CMAKE_CURRENT_BINARY_DIR}/checkpoint)
add_test(NAME example_checkpoint COMMAND engram_cli synth ${checkpoint} --shape small)
add_test(NAME example_serve COMMAND serve ${checkpoint})
set_tests_properties(example_checkpoint PROPERTIES FIXTURES_SETUP example)
set_tests_properties(example_serve PROPERTIES FIXTURES_REQUIRED example)
