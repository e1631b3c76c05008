#pragma once

#include "formats/row_format.hpp"

namespace engram {

/// One of ggml's types: blocks of elements with their scales inside.
struct GgufType {
  uint32_t number = 0;
  const char* name = nullptr;
  int32_t block = 0;  // elements; 0 for a type that we only know by name
  int32_t block_bytes = 0;
  Encoding encoding{};  // set by the registry
};

}  // namespace engram
