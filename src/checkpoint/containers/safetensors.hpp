#pragma once

#include "checkpoint/containers/container.hpp"

namespace engram {

/// Adds the tensors of one file.
void read_safetensors(const std::shared_ptr<const File>& file, Container& container);

/// Adds the tensors that an index names, without opening their files.
void read_safetensors_index(const File& index, Container& container);

/// "BF16", "F8_E4M3", ...
const char* safetensors_name_of(DType dtype);

/// The inverse; none for a type that we do not know.
DType safetensors_type_named(std::string_view name);

}  // namespace engram
