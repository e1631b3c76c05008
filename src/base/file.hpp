#pragma once

#include <cstdint>
#include <string>

namespace engram {

/// A regular file, open for reading and mapped whole.
class File {
 public:
  /// Throws ENGRAM_ERROR_NOT_FOUND for a path that is not there.
  explicit File(std::string path);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const { return size_; }

  /// Touching this raises SIGBUS if the file has shrunk, so it serves only while a checkpoint is
  /// being opened. Later reads use read().
  const uint8_t* mapping() const { return mapping_; }

  /// Reads exactly these bytes, or throws an error that names the file.
  void read(void* to, int64_t offset, int64_t bytes) const;

  /// Turns the kernel's read-ahead off.
  void expect_random_reads() const;

 private:
  std::string path_;
  int descriptor_;
  int64_t size_ = 0;
  uint8_t* mapping_ = nullptr;
};

}  // namespace engram
