#pragma once

#include "formats/array.hpp"

namespace engram::cli {

/// Between the floating-point types, rounding to nearest even.
Array to_float(Array array, engram_dtype dtype);

}  // namespace engram::cli
