// Which of a checkpoint's files a load reads, so that a download can leave out the others.
#pragma once

#include <string>

namespace engram {

struct CheckpointSource;

/// The JSON of engram_checkpoint_files.
std::string list_checkpoint_files(const CheckpointSource& source);

}  // namespace engram
