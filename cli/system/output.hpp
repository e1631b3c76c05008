#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/paths.hpp"

namespace engram::cli {

/// Where a result goes. A file is replaced at one stroke, behind any symbolic links. A pipe, a
/// device or a descriptor such as /dev/stdout is written where it stands, so `>>` appends.
class Output {
 public:
  /// Finds the usual reasons for write_all to fail, before any long work.
  explicit Output(std::string path);

  bool is_standard_output() const;

  /// Whether writing would destroy an input. "-" is standard input.
  bool overwrites(const std::string& input) const;
  bool collides_with(const Output& other) const;

  struct Contents {
    const Output& output;
    std::vector<std::string_view> parts;
  };

  /// No file is replaced before every output has been written.
  static void write_all(const std::vector<Contents>& all);

 private:
  void write_stream(const std::vector<std::string_view>& parts) const;

  std::string path_;
  std::optional<FileId> id_;       // absent for a new file
  std::optional<int> descriptor_;  // that is open already, and is the one to write to
  std::string replaced_;           // the file behind any links; empty for a stream
};

}  // namespace engram::cli
