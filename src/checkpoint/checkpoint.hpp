#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/needed_files.hpp"
#include "description/layer.hpp"

namespace engram {

struct CheckpointSource {
  std::string path;
  std::optional<int32_t> layer;             // may be left out when there is only one
  std::vector<int32_t> token_map;           // if not empty, in place of the one from tokenizer.json
  std::optional<std::string> tensor;        // any matrix, in place of the Engram table
  std::optional<bool> zero_centered_norms;  // for a file that does not tell
};

// None of the three reads a table's rows. The result is valid, and keeps only the table's files
// open. Only read_table takes `source.tensor`.

/// A given `table` takes the place of the checkpoint's own, which need not be there. Only its
/// format and its rows are looked at. Throws TablesAlone for a file that has nothing else.
LayerDescription read_checkpoint(const CheckpointSource& source,
                                 const StoredMatrix* table = nullptr);

/// Needs only the table's tensors.
TableDescription read_table(const CheckpointSource& source);

/// Needs neither the table nor the projection.
HashDescription read_hash(const CheckpointSource& source);

/// The JSON of engram_checkpoint_inspect.
std::string inspect_checkpoint(const CheckpointSource& source);

}  // namespace engram
