#pragma once

#include <string>
#include <string_view>

#include "formats/array.hpp"

namespace engram::cli {

/// Whether the text opens a list as JSON, Python, NumPy or PyTorch print one.
bool is_bracketed(std::string_view text);

/// Throws if no file of ids starts like this.
void expect_ids_start(std::string_view start);

/// From a .npy file's contents, a list in brackets, or integers separated by commas or white space.
/// The result is int64 and not empty: (T) for one sequence, or (B,S).
Array parse_ids(std::string contents);

}  // namespace engram::cli
