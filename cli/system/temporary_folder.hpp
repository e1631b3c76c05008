#pragma once

#include <string>
#include <vector>

#include "system/files.hpp"

namespace engram::cli {

/// A new folder under TMPDIR, removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::string& path() const { return path_; }

  /// Opens each file, and puts a link to the descriptor in its place. This process reads them as
  /// before, and their room on the disk is freed even if it is killed.
  void tie_files_to_process();

 private:
  std::string path_;
  std::vector<Stream> held_;
};

}  // namespace engram::cli
