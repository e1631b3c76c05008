#pragma once

#include "checkpoint/containers/container.hpp"

namespace engram {

/// Adds the tensors of one file.
void read_safetensors(const std::shared_ptr<const File>& file, Container& container);

struct IndexedPart {
  Container::SharedSource source;
  int64_t listed = 0;  // tensors
};
using IndexedParts = std::map<std::string, IndexedPart>;  // by file

/// Adds the tensors that an index names, without opening their files.
IndexedParts read_safetensors_index(const File& index, Container& container);

/// Adds what else is in those of the parts that are at hand. To transformers an index only names
/// the files, all of whose tensors count.
void add_unlisted_tensors(const IndexedParts& parts, Container& container);

/// "BF16", "F8_E4M3", ...
const char* safetensors_name_of(DType dtype);

/// The inverse; none for a type that we do not know.
DType safetensors_type_named(std::string_view name);

}  // namespace engram
