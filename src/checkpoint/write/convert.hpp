#pragma once

#include <optional>

#include "base/progress.hpp"
#include "checkpoint/checkpoint.hpp"
#include "checkpoint/write/requantize.hpp"

namespace engram {

struct ConvertOptions {
  RequantizeOptions rows;
  bool overwrite = false;
  std::vector<Overlay> overlays;  // to merge into the table
};

/// Writes the source's layer, or the matrix that it names, as the file of families/converted.hpp.
/// A trellis table whose target has the name of exllamav3's file is written as that one instead.
ConvertReport convert_checkpoint(const CheckpointSource& source, const std::string& target,
                                 const ConvertOptions& options);

}  // namespace engram
