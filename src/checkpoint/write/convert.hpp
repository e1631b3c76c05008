#pragma once

#include <optional>

#include "base/progress.hpp"
#include "checkpoint/checkpoint.hpp"
#include "checkpoint/write/requantize.hpp"

namespace engram {

struct ConvertOptions {
  RowDecoder (*decoder_of)(Encoding);  // the fast ones are a backend's, which this part cannot see
  std::optional<std::string> table_type;  // absent keeps the table's bytes
  bool overwrite = false;
  Progress progress;
  std::vector<Overlay> overlays;  // to merge into the table
};

/// Writes the source's layer, or the matrix that it names, as the file of families/converted.hpp.
ConvertReport convert_checkpoint(const CheckpointSource& source, const std::string& target,
                                 const ConvertOptions& options);

}  // namespace engram
