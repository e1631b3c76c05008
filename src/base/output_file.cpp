#include "checkpoint/write/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "base/error.hpp"

namespace engram {

OutputFile::OutputFile(std::string path, bool overwrite)
    : path_(std::move(path)), overwrite_(overwrite) {
  expect_free_name();
  const size_t name_at = path_.rfind('/') + 1;
  for (int attempt = 0; descriptor_ < 0; ++attempt) {
    partial_ = fmt::format("{}.{:.200}.partial{}", path_.substr(0, name_at), path_.substr(name_at),
                           attempt);
    descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0 && errno != EEXIST) refuse(errno);
  }
}

OutputFile::~OutputFile() {
  close(descriptor_);
  if (!partial_.empty()) unlink(partial_.c_str());
}

void OutputFile::refuse(int error) const {
  fail(error == ENOENT ? ENGRAM_ERROR_NOT_FOUND : ENGRAM_ERROR_CHECKPOINT,
       "{}: cannot be written: {}", path_, system_message(error));
}

void OutputFile::expect_free_name() const {
  if (path_.empty() || path_.ends_with('/')) bad_value("'{}' is not the name of a file", path_);
  struct stat status {};
  if (lstat(path_.c_str(), &status) != 0) return;
  if (!S_ISREG(status.st_mode) && !S_ISLNK(status.st_mode)) {
    bad_value("{}: this is a folder or a device, but must name a file", path_);
  }
  if (!overwrite_) bad_value("{}: the file exists, and overwriting was not asked for", path_);
}

void OutputFile::expect_room(int64_t bytes) const {
  struct statvfs disk {};
  if (fstatvfs(descriptor_, &disk) != 0 || disk.f_blocks == 0) return;  // some do not say
  const uint64_t room = disk.f_bavail * disk.f_frsize;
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

void OutputFile::sync() const {
  if (fsync(descriptor_) != 0) refuse(errno);
}

void OutputFile::commit() {
  expect_free_name();
  if (rename(partial_.c_str(), path_.c_str()) != 0) refuse(errno);
  partial_.clear();
}

}  // namespace engram
