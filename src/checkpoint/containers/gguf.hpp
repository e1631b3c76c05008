#pragma once

#include "checkpoint/containers/container.hpp"

namespace engram {

/// Opens a GGUF file in container.folder, or all parts of the split file that it belongs to. A
/// later part that cannot be read matters only if a tensor is missing.
///
/// Keys with a number, a string, a short list of integers or a token map become the config. Of any
/// other list only "KEY.length" is kept.
void open_gguf(const std::string& name, Container& container);

/// The name of a split file's first part; any other name as it is.
std::string first_gguf_part(const std::string& name);

}  // namespace engram
