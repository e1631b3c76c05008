// The file that `engram convert` writes. Every later release must open it. A reader ignores keys
// that it does not know and refuses such tensors. docs/checkpoints.md defines it.
#pragma once

#include <cstdint>
#include <string>

namespace engram {

class Container;
struct TableDescription;

constexpr const char* kConvertedKey = "flash_engram";  // in the safetensors metadata
constexpr int64_t kConvertedVersion = 2;
constexpr const char* kConvertedPlanes[] = {".codes", ".scales", ".biases"};
constexpr const char* kConvertedRows = ".rows";  // those side by side, from version 2 on

/// The family of a table that was asked for by its tensor's name.
constexpr const char* kMatrixFamily = "matrix";

/// Whether this is a converted file that has only its "table".
bool is_converted_matrix(const Container& container);

/// Sets the matrix and the dtype if this is a converted file, and `name` is "table" or
/// "projection.I", with or without ".codes", ".rows" or ".weight".
bool read_converted_matrix(const Container& container, const std::string& name,
                           TableDescription& table);

}  // namespace engram
