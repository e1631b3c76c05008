#pragma once

#include <string>

#include "formats/array.hpp"

namespace engram::cli {

/// From a .npy file's contents, a JSON list, or integers separated by commas or white space.
/// The result is int64 and not empty: (T) for one sequence, or (B,S).
Array parse_ids(std::string contents);

}  // namespace engram::cli
