#include "checkpoint/gguf_types.hpp"

#include "formats/registry.hpp"

namespace engram {
namespace {

// ggml keeps no weights in these. Q8_1's block has 36 bytes there, and 40 in the gguf package.
constexpr GgufType kKnownByName[] = {{9, "Q8_1"}, {24, "I8"}, {25, "I16"}};

template <class Matches>
const GgufType* find(const Matches& matches) {
  for (const FormatEntry& entry : all_formats()) {
    if (entry.gguf.name != nullptr && matches(entry.gguf)) return &entry.gguf;
  }
  for (const GgufType& type : kKnownByName) {
    if (matches(type)) return &type;
  }
  return nullptr;
}

}  // namespace

const GgufType* gguf_type_numbered(uint32_t number) {
  return find([&](const GgufType& type) { return type.number == number; });
}

const GgufType* gguf_type_named(std::string_view name) {
  return find([&](const GgufType& type) { return type.name == name; });
}

}  // namespace engram
