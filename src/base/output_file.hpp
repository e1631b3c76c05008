#pragma once

#include <cstdint>
#include <string>

namespace engram {

/// A file that gets its name only when it is whole. Until then it has a hidden one beside it, and
/// is removed if the work fails.
class OutputFile {
 public:
  /// Unless `overwrite` is set, a file under that name is an error, now and in commit().
  OutputFile(std::string path, bool overwrite);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  /// Throws now if the disk lacks the room.
  void expect_room(int64_t bytes) const;

  /// Any number of threads may write at once.
  void write(int64_t offset, const void* data, int64_t bytes) const;

  /// Waits until the bytes are on the disk.
  void sync() const;
  void commit();

 private:
  [[noreturn]] void refuse(int error) const;
  void expect_free_name() const;

  std::string path_;
  std::string partial_;  // empty once committed
  bool overwrite_;
  int descriptor_ = -1;
};

}  // namespace engram
