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

/// Reads headers and small weights only. The result is valid, and keeps its files open.
LayerDescription read_checkpoint(const CheckpointSource& source);

/// The JSON of engram_checkpoint_inspect.
std::string inspect_checkpoint(const CheckpointSource& source);

}  // namespace engram
