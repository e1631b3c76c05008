// ggml's quantized types, by what a file calls them.
#pragma once

#include <string_view>

#include "formats/gguf_type.hpp"

namespace engram {

/// Each is null if there is no such type.
const GgufType* gguf_type_numbered(uint32_t number);
const GgufType* gguf_type_named(std::string_view name);

}  // namespace engram
