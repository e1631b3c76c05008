#pragma once

#include <optional>

#include "core/description.hpp"
#include "core/progress.hpp"

namespace engram {

struct ConvertOptions {
  std::optional<std::string> table_type;  // absent keeps the table's bytes
  bool overwrite = false;
  Progress progress;
};

struct ConvertReport {
  double relative_error = 0;
  double max_error = 0;
  int64_t table_bytes = 0;
};

/// Writes a layer on the host as the file of families/converted.hpp, a few megabytes at a time.
ConvertReport convert_layer(const LayerDescription& layer, const std::string& target,
                            const ConvertOptions& options);

}  // namespace engram
