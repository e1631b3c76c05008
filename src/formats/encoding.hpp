// The names of the storage formats, for the few files that mean a particular one, and for those
// that include encodings-inl.hpp.
#pragma once

#include <bit>
#include <string_view>

#include "encoding_names.inc"  // ENGRAM_ENCODINGS, which the build collects from encodings/
#include "formats/gguf_type.hpp"
#include "formats/trellis.hpp"

namespace engram {

#define ENGRAM_ENUMERATOR(name) name,
enum class Encoding : int32_t { ENGRAM_ENCODINGS(ENGRAM_ENUMERATOR) };
#undef ENGRAM_ENUMERATOR

static_assert(Encoding{} == Encoding::kF32);

/// For float32, float16 or bfloat16 elements.
inline Encoding plain_encoding(DType dtype) {
  if (dtype == DType::kF32) return Encoding::kF32;
  return dtype == DType::kBf16 ? Encoding::kBf16 : Encoding::kF16;
}

}  // namespace engram
