#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "base/file.hpp"

namespace engram {

/// Lets a parser walk through a file in small steps. It holds one window of the file, so what the
/// parser skips is not read.
class FileWindow {
 public:
  explicit FileWindow(const File& file) : file_(file) {}

  const File& file() const { return file_; }

  /// These bytes, which must lie within the file. They are valid until the next call.
  std::string_view view(int64_t offset, int64_t bytes) {
    if (offset < start_ || offset + bytes > start_ + std::ssize(window_)) {
      window_ = file_.read_text(offset, std::max(bytes, std::min(kBytes, file_.size() - offset)));
      start_ = offset;
    }
    return std::string_view(window_).substr(offset - start_, bytes);
  }

 private:
  static constexpr int64_t kBytes = 64 << 10;

  const File& file_;
  int64_t start_ = 0;
  std::string window_;
};

}  // namespace engram
