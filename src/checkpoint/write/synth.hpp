#pragma once

#include <string>

#include "base/progress.hpp"

namespace engram {

/// As engram_synth_options has them; empty for the default.
struct SynthOptions {
  std::string family;
  std::string shape;
  std::string table_type;
  int64_t table_bytes = 0;
  uint64_t seed = 0;
  Progress progress;
};

/// `path` is the folder.
void synth_checkpoint(const std::string& path, const SynthOptions& options);

}  // namespace engram
