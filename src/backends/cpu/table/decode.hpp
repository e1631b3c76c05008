// Stored rows into float32, and float32 to and from the activation types.
#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "formats/row_format.hpp"

namespace engram::cpu {

RowDecoder row_decoder(Isa isa, Encoding encoding);

using Convert = void (*)(const void* from, int64_t count, void* to);

/// Between activation types. They are the same, or one of them is float32.
Convert converter(Isa isa, DType from, DType to);

}  // namespace engram::cpu
