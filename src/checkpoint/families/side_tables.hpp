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

/// The multipliers and the sizes in `layer`'s part of an EXL3 file, which need no config and no
/// token map. Empty if the container has none.
HashDescription exl3_hash_constants(const Container& container, int32_t layer);

/// All that read_layer_table() might read beside the container's own, relative to its folder.
Names side_table_files(const Container& container);

/// Those in a file beside a model that lacks its table, if that file has no layer of its own.
/// `leaves` are the names of the multipliers, the sizes and the offsets under `prefix`.
HashTensors hash_tensors_beside(const Container& model, const std::string& prefix,
                                const std::array<const char*, 3>& leaves);

/// The names of its tables, if the container is a file that has nothing else.
Names tables_alone(const Container& container);

/// The refusal of such a file where a layer is wanted.
struct TablesAlone : Error {
  explicit TablesAlone(const Container& container);
};

/// The decoder layer in a tensor's name.
std::optional<int32_t> layer_in(const std::string& name);

/// The name of its matrix, or of that of `layer` among several, if the container has only tables
/// and is no family's checkpoint.
std::optional<std::string> lone_table(const Container& container, std::optional<int32_t> layer);

}  // namespace engram
