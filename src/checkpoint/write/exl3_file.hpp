// The file in which exllamav3 keeps a model's table.
#pragma once

#include "checkpoint/trellis_marks.hpp"
#include "checkpoint/write/safetensors_writer.hpp"
#include "description/layer.hpp"

namespace engram {

/// Throws unless the file can stand for this table.
void expect_exl3_source(const TableDescription& source, const std::string& target);

/// Lays out the file for a table of the source's hash, and gives the name of its rows' tensor.
std::string lay_out_exl3_file(const TableDescription& source, const StoredMatrix& table,
                              SafetensorsWriter& writer);

}  // namespace engram
