#include "base/output_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>
#include <tuple>

#include "base/error.hpp"
#include "base/paths.hpp"

namespace engram {
namespace {

namespace fs = std::filesystem;

constexpr size_t kRandomDigits = 16;

/// linkat takes an unnamed file by this path. By its descriptor, it would need a privilege.
std::string proc_entry(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

}  // namespace

OutputFile::OutputFile(std::string path, bool overwrite, bool resumable)
    : path_(std::move(path)), overwrite_(overwrite) {
  if (path_.empty() || path_.ends_with('/')) bad_value("'{}' is not the name of a file", path_);
  std::error_code error;
  target_ = fs::absolute(path_, error);
  if (error) refuse(error.value());
  folder_ = parent_of(target_);
  expect_free_name();
  if (resumable) {
    open_resumable();
  } else if (!open_unnamed()) {
    open_hidden();
  }
  if (!kept_) inherit_permissions();
}

OutputFile::~OutputFile() {
  if (!hidden_.empty() && !kept_) unlink(hidden_.c_str());
  close(descriptor_);
}

void OutputFile::refuse(int error) const {
  fail(error == ENOENT ? ENGRAM_ERROR_NOT_FOUND : ENGRAM_ERROR_CHECKPOINT,
       "{}: cannot be written: {}", path_, system_message(error));
}

void OutputFile::expect_free_name() const {
  struct stat status {};
  if (lstat(target_.c_str(), &status) != 0) {
    if (errno != ENOENT) refuse(errno);
    return;
  }
  if (descriptor_named(target_) ||
      (stat(target_.c_str(), &status) == 0 && !S_ISREG(status.st_mode))) {
    bad_value("{}: this is a folder, a device or a stream, but must name a file", path_);
  }
  if (!overwrite_) bad_value("{}: the file exists, and overwriting was not asked for", path_);
}

std::string OutputFile::hidden_prefix() const {
  return fmt::format(".{}.partial-", file_name_of(target_).substr(0, 200));
}

/// Never the same twice, so that a writer whose file was removed cannot commit another's.
std::string OutputFile::new_hidden_path() const {
  std::random_device random;
  return fmt::format("{}{}{:0{}x}", folder_, hidden_prefix(), uint64_t{random()} << 32 | random(),
                     kRandomDigits);
}

bool OutputFile::open_unnamed() {
  descriptor_ = open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor_ < 0) return false;
  if (file_id(proc_entry(descriptor_))) return true;
  close(descriptor_);
  return false;
}

void OutputFile::open_hidden() {
  remove_abandoned();
  hidden_ = new_hidden_path();
  descriptor_ = open(hidden_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) refuse(errno);
  flock(descriptor_, LOCK_EX);  // says that the writer lives; without locks, nothing is removed
}

void OutputFile::open_resumable() {
  hidden_ = target_ + ".partial";
  descriptor_ = open(hidden_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666);
  if (descriptor_ < 0) {
    const int error = errno;
    path_ += ".partial";
    refuse(error);
  }
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor_);
    bad_value("{}: another conversion is writing it", hidden_);
  }
  kept_ = size() > 0;
}

void OutputFile::remove_abandoned() const {
  const std::string prefix = hidden_prefix();
  std::error_code error;
  for (fs::directory_iterator at(folder_, error), end; at != end; at.increment(error)) {
    const std::string name = at->path().filename();
    if (!name.starts_with(prefix) || name.size() != prefix.size() + kRandomDigits) continue;
    const int left = open(at->path().c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (left < 0) continue;
    if (flock(left, LOCK_EX | LOCK_NB) == 0) unlink(at->path().c_str());
    close(left);
  }
}

/// Some file systems have neither owners nor modes, so a failure is no error.
void OutputFile::inherit_permissions() const {
  struct stat old {};
  if (lstat(target_.c_str(), &old) != 0 || !S_ISREG(old.st_mode)) return;
  std::ignore = fchown(descriptor_, static_cast<uid_t>(-1), old.st_gid);
  fchmod(descriptor_, old.st_mode & ACCESSPERMS);
}

void OutputFile::expect_room(int64_t bytes) const {
  struct statvfs disk {};
  if (fstatvfs(descriptor_, &disk) != 0 || disk.f_blocks == 0) return;  // some do not say
  struct stat own {};
  fstat(descriptor_, &own);
  const uint64_t room = disk.f_bavail * disk.f_frsize + own.st_blocks * S_BLKSIZE;
  if (static_cast<uint64_t>(bytes) > room) {
    bad_checkpoint("{}: the file needs {} bytes, but the disk has {} free", path_, bytes, room);
  }
}

void OutputFile::write(int64_t offset, const void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t put =
        pwrite(descriptor_, static_cast<const uint8_t*>(data) + done, bytes - done, offset + done);
    if (put < 0 && errno != EINTR) refuse(errno);
    if (put > 0) done += put;
  }
}

int64_t OutputFile::size() const { return lseek(descriptor_, 0, SEEK_END); }

bool OutputFile::read(int64_t offset, void* data, int64_t bytes) const {
  return pread(descriptor_, data, bytes, offset) == bytes;
}

void OutputFile::truncate(int64_t bytes) const {
  if (ftruncate(descriptor_, bytes) != 0) refuse(errno);
}

void OutputFile::sync() const {
  if (fsync(descriptor_) != 0) refuse(errno);
}

/// A link cannot replace a file, but a renaming can.
void OutputFile::link_hidden() {
  const std::string path = new_hidden_path();
  const std::string entry = proc_entry(descriptor_);
  if (linkat(AT_FDCWD, entry.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    refuse(errno);
  }
  hidden_ = path;
}

void OutputFile::commit_together(const std::vector<OutputFile*>& files) {
  for (const OutputFile* file : files) file->sync();
  for (OutputFile* file : files) {
    file->expect_free_name();
    if (file->hidden_.empty()) file->link_hidden();
  }
  for (OutputFile* file : files) {
    if (rename(file->hidden_.c_str(), file->target_.c_str()) != 0) file->refuse(errno);
    file->hidden_.clear();
  }
}

}  // namespace engram
