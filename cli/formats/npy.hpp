// NumPy's .npy format, versions 1 to 3.
#pragma once

#include <string>
#include <string_view>

#include "formats/array.hpp"

namespace engram::cli {

bool is_npy(std::string_view contents);

/// Needs only the file's start.
engram_dtype npy_dtype(std::string_view contents);

/// Integers and floating-point numbers, in either byte order and either memory order.
Array parse_npy(std::string contents);

/// What stands before the array's bytes in a file.
std::string npy_header(const Array& array);

}  // namespace engram::cli
