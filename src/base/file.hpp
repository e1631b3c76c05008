#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace engram {

/// A regular file as it was when it was opened, for any thread to read. A file whose size or
/// modification time has changed since gives ENGRAM_ERROR_CHECKPOINT, where a load from a mapping
/// would raise SIGBUS.
///
/// All Files together keep at most a quarter of the free descriptors. One that keeps its own goes
/// on serving whatever becomes of its name. The others are opened for each use, and their path must
/// still lead to the same file.
class File {
 public:
  /// What fstat() said at the first opening. Times are in nanoseconds.
  struct Identity {
    uint64_t device = 0;
    uint64_t inode = 0;
    int64_t size = 0;
    uint64_t modified = 0;
    uint64_t status_changed = 0;  // also moves with chmod, link and rename, so no read looks at it
  };

  /// A descriptor for a few reads in a row. Bytes that were read through it count only once a later
  /// expect_unchanged() has passed.
  class Handle {
   public:
    explicit Handle(const File& file);
    ~Handle();
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;

    int descriptor() const { return descriptor_; }
    void read(void* to, int64_t offset, int64_t bytes) const;
    void expect_unchanged() const;

   private:
    const File& file_;
    int descriptor_;
  };

  /// Throws ENGRAM_ERROR_NOT_FOUND for a path that is not there.
  explicit File(std::string path);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& path() const { return path_; }
  int64_t size() const { return identity_.size; }
  const Identity& identity() const { return identity_; }

  /// Negative while the file keeps none. Otherwise it is valid as long as the File.
  int kept_descriptor() const { return kept_.load(std::memory_order_acquire); }

  /// Reads exactly these bytes of the unchanged file, or throws an error that names it.
  void read(void* to, int64_t offset, int64_t bytes) const;
  std::string read_text(int64_t offset, int64_t bytes) const;

  /// Turns the kernel's read-ahead off.
  void expect_random_reads() const;

 private:
  int open_again() const;
  void keep_if_allowed(int descriptor) const;

  std::string path_;
  std::string real_path_;  // proof against chdir() and against links that come to point elsewhere
  Identity identity_;
  mutable std::atomic<int> kept_ = -1;
  mutable std::atomic<bool> random_reads_ = false;
};

}  // namespace engram
