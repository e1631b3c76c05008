// The files that `engram run` reads and writes.
#pragma once

#include <optional>

#include "commands/commands.hpp"
#include "formats/array.hpp"
#include "formats/vocabulary.hpp"
#include "system/output.hpp"

namespace engram::cli {

/// From a file, from standard input, or from the argument itself.
Array read_ids(const std::string& argument);

/// In a type that a layer can have.
Array read_hidden(const std::string& path);

/// Empty if no tokenizer was named and none lies with the checkpoint.
Vocabulary read_vocabulary(std::string path, const Source& source);

struct RunOutputs {
  /// Refuses an output that would replace the other, an input, or a file of the checkpoint.
  explicit RunOutputs(const RunOptions& options);

  bool use_standard_output() const;

  std::optional<Output> result;
  std::optional<Output> report;
};

}  // namespace engram::cli
