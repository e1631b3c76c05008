#pragma once

#include "formats/array.hpp"

namespace engram::cli {

/// From any floating-point type to float32, bfloat16 or float16, rounded as the library does.
Array to_float(Array array, engram_dtype dtype);

}  // namespace engram::cli
