#pragma once

#include <optional>

#include "base/progress.hpp"
#include "checkpoint/checkpoint.hpp"

namespace engram {

struct ConvertOptions {
  RowDecoder (*decoder_of)(Encoding);  // the fast ones are a backend's, which this part cannot see
  std::optional<std::string> table_type;  // absent keeps the table's bytes
  bool overwrite = false;
  Progress progress;
};

struct ConvertReport {
  double relative_error = 0;
  double max_error = 0;
  int64_t source_table_bytes = 0;
  int64_t target_table_bytes = 0;
};

/// Writes the source's layer as the file of families/converted.hpp, a few megabytes at a time.
ConvertReport convert_checkpoint(const CheckpointSource& source, const std::string& target,
                                 const ConvertOptions& options);

}  // namespace engram
