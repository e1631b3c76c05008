// Which of a checkpoint's files a load reads, so that a download can leave out the others.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace engram {

struct CheckpointSource;

/// The fields of engram_source that concern only a download.
struct Download {
  std::string part = "layer";
  std::optional<std::vector<std::string>> listing;
};

/// The JSON of engram_checkpoint_files.
std::string list_checkpoint_files(const CheckpointSource& source, const Download& download);

}  // namespace engram
