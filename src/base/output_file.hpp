#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace engram {

/// A file that gets its name only when it is whole: the atomic writer of the library and the
/// command. Until then it has no name (O_TMPFILE), so even a killed process leaves nothing. Where
/// the file system cannot do that, as NFS cannot, it has a hidden name, and the next writer of the
/// same path removes what a killed one left.
class OutputFile {
 public:
  /// Unless `overwrite` is set, a file under that name is an error, now and in commit(). A symbolic
  /// link is replaced, not followed. A replaced file hands on its permissions.
  ///
  /// A `resumable` one is written as PATH.partial, and begins with what that has already.
  OutputFile(std::string path, bool overwrite, bool resumable = false);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  /// Throws now if the disk lacks the room for a file of that size.
  void expect_room(int64_t bytes) const;

  /// Any number of threads may write at once.
  void write(int64_t offset, const void* data, int64_t bytes) const;

  int64_t size() const;
  bool read(int64_t offset, void* data, int64_t bytes) const;  // false if it lacks them
  void truncate(int64_t bytes) const;
  void sync() const;

  /// For a resumable file: it stays if it is never committed, as one that was found does.
  void keep_unfinished() { kept_ = true; }
  const std::string& unfinished_path() const { return hidden_; }

  void commit() { commit_together({this}); }

  /// Waits until all are on the disk, and only then names them, in this order.
  static void commit_together(const std::vector<OutputFile*>& files);

 private:
  [[noreturn]] void refuse(int error) const;
  void expect_free_name() const;
  std::string hidden_prefix() const;
  std::string new_hidden_path() const;
  bool open_unnamed();
  void open_hidden();
  void open_resumable();
  void remove_abandoned() const;
  void inherit_permissions() const;
  void link_hidden();

  std::string path_;    // as it was given, for messages
  std::string folder_;  // absolute, since a progress callback may change the working directory
  std::string target_;  // in folder_
  std::string hidden_;  // empty while the file has no name, and once it has its own
  bool overwrite_;
  bool kept_ = false;
  int descriptor_ = -1;
};

}  // namespace engram
