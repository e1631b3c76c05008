// Tables in files that no index lists, and the message for a table that is nowhere.
#pragma once

#include "checkpoint/families/family.hpp"

namespace engram {

/// read_table_matrix(), from a side file if the container has no such table. A side file that does
/// not tell its layer counts only for a model's `only_layer`.
StoredMatrix read_layer_table(const Container& container, const std::string& stem,
                              const TableShape& shape, bool only_layer = false);

/// A layer's stored hash constants. Each may be absent.
struct HashTensors {
  StoredTensor multipliers;
  StoredTensor sizes;
  StoredTensor offsets;
};

/// Those beside the table `stem`, if that is EXL3's.
std::optional<HashTensors> exl3_hash_tensors(const Container& container, const std::string& stem);

/// All that read_layer_table() might read beside the container's own, relative to its folder.
Names side_table_files(const Container& container);

/// The name of its matrix, if the container is one table and no family's checkpoint.
std::optional<std::string> lone_table(const Container& container);

}  // namespace engram
