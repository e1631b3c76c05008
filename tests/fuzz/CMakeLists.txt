# One libFuzzer target for each container that we parse. docs/checkpoints.md says how to run them.
# In other builds only the shared source is compiled, so that it keeps working.
add_library(engram_fuzz OBJECT fuzz_checkpoint.cpp)
target_link_libraries(engram_fuzz PRIVATE engram_options PUBLIC engram_checkpoint)

# engram_fuzzer(<name> <files>...): an input is the contents of these files, in this order.
# seeds.py reads the lists here.
function(engram_fuzzer name)
  list(JOIN ARGN " " files)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "extern const char* const kFuzzedFiles = \"${files}\";\n")
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE engram_fuzz -fsanitize=fuzzer)
endfunction()

if(ENGRAM_SANITIZE MATCHES fuzzer)
  engram_fuzzer(safetensors config.json model.safetensors model.safetensors.index.json
    quant_model_weights.safetensors.index.json model-00001-of-00002.safetensors
    model-00002-of-00002.safetensors layer1.safetensors tokenizer.json engram_token_map.json
    ngram_table.bin ngram-table.safetensors ngram_embedding.safetensors)
  engram_fuzzer(gguf whole.gguf m-00001-of-00002.gguf m-00002-of-00002.gguf)
  engram_fuzzer(onnx model.onnx engram.onnx engram.onnx.data genai_config.json)
endif()

# The readers of the `engram` command.
add_library(engram_fuzz_command OBJECT fuzz_command.cpp)
target_link_libraries(engram_fuzz_command PRIVATE engram_options PUBLIC engram_cli_formats)
if(ENGRAM_SANITIZE MATCHES fuzzer)
  add_executable(fuzz_command)
  target_link_libraries(fuzz_command PRIVATE engram_fuzz_command -fsanitize=fuzzer)
endif()
