// ggml's quantized types: blocks of elements with their scales inside.
#pragma once

#include <optional>
#include <string_view>

#include "formats/row_formats.hpp"

namespace engram {

struct GgufType {
  uint32_t number;
  const char* name;
  int32_t block;  // elements; 0 for a type that we only know by name
  int32_t block_bytes;
  std::optional<Encoding> encoding;                  // if kernels read it as it is stored ...
  void (*decode)(const uint8_t* block, float* out);  // ... or else, to decode a projection at load
  bool lacks_codebook;                               // in this build, so decode must not be called
};

/// Each is null if there is no such type.
const GgufType* gguf_type_numbered(uint32_t number);
const GgufType* gguf_type_named(std::string_view name);
const GgufType* gguf_type_of(Encoding encoding);

}  // namespace engram
