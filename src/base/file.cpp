#include "base/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <utility>

#include "base/descriptor_budget.hpp"
#include "base/error.hpp"

namespace engram {
namespace {

constinit DescriptorBudget budget(4);

/// Closes a descriptor that is not handed on.
class Opened {
 public:
  /// O_NONBLOCK keeps the opening of a pipe from waiting. It is then cleared, or io_uring would
  /// refuse to wait for the disk.
  explicit Opened(const std::string& path)
      : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ >= 0) fcntl(descriptor_, F_SETFL, 0);
  }
  ~Opened() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  Opened(const Opened&) = delete;
  Opened& operator=(const Opened&) = delete;

  int get() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }

 private:
  int descriptor_;
};

uint64_t nanoseconds(const timespec& time) {
  return static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
}

File::Identity identity_of(int descriptor, const std::string& path) {
  struct stat status {};
  if (fstat(descriptor, &status) != 0) bad_checkpoint("{}: {}", path, system_message(errno));
  if (!S_ISREG(status.st_mode)) bad_checkpoint("{}: this is not a regular file", path);
  return {status.st_dev, status.st_ino, status.st_size, nanoseconds(status.st_mtim),
          nanoseconds(status.st_ctim)};
}

void expect_same_contents(const File& file, const File::Identity& now) {
  if (now.size != file.size()) {
    bad_checkpoint("{}: the file was {} while in use: it had {} bytes, and now has {}", file.path(),
                   now.size < file.size() ? "cut short" : "changed", file.size(), now.size);
  }
  if (now.modified != file.identity().modified) {
    bad_checkpoint("{}: the file was changed while in use: it has another modification time",
                   file.path());
  }
}

}  // namespace

File::File(std::string path) : path_(std::move(path)) {
  Opened opened(path_);
  if (opened.get() < 0) {
    const int error = errno;
    fail(error == ENOENT || error == ENOTDIR ? ENGRAM_ERROR_NOT_FOUND : ENGRAM_ERROR_CHECKPOINT,
         "{}: {}", path_, system_message(error));
  }
  identity_ = identity_of(opened.get(), path_);
  if (budget.take(opened.get())) {
    kept_ = opened.release();
    return;
  }
  std::error_code unnamed;  // as /proc/self/fd/N is for a file that is in no folder
  real_path_ = std::filesystem::canonical(path_, unnamed);
  if (unnamed) real_path_ = path_;
}

File::~File() {
  if (kept_ < 0) return;
  close(kept_);
  budget.give_back();
}

int File::open_again() const {
  Opened opened(real_path_);
  if (opened.get() < 0) {
    bad_checkpoint("{}: the file is in use, but could not be opened again: {}", path_,
                   system_message(errno));
  }
  const Identity now = identity_of(opened.get(), path_);
  if (now.device != identity_.device || now.inode != identity_.inode) {
    bad_checkpoint("{}: the file was replaced by another while in use", path_);
  }
  expect_same_contents(*this, now);
  if (random_reads_) posix_fadvise(opened.get(), 0, 0, POSIX_FADV_RANDOM);
  keep_if_allowed(opened.get());
  return opened.release();
}

// Other files may have been closed since this one was refused.
void File::keep_if_allowed(int descriptor) const {
  int none = -1;
  if (budget.take(descriptor) && !kept_.compare_exchange_strong(none, descriptor)) {
    budget.give_back();
  }
}

void File::read(void* to, int64_t offset, int64_t bytes) const {
  const Handle handle(*this);
  handle.read(to, offset, bytes);
  handle.expect_unchanged();
}

std::string File::read_text(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  read(text.data(), offset, bytes);
  return text;
}

// A hint, which some file systems refuse.
void File::expect_random_reads() const {
  random_reads_ = true;
  posix_fadvise(Handle(*this).descriptor(), 0, 0, POSIX_FADV_RANDOM);
}

File::Handle::Handle(const File& file) : file_(file), descriptor_(file.kept_descriptor()) {
  if (descriptor_ < 0) descriptor_ = file.open_again();
}

File::Handle::~Handle() {
  if (descriptor_ != file_.kept_descriptor()) close(descriptor_);
}

void File::Handle::read(void* to, int64_t offset, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<uint8_t*>(to) + done, bytes - done, offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      bad_checkpoint("{}: the file was cut short: it had {} bytes, and now has none at {}",
                     file_.path(), file_.size(), offset + done);
    } else if (errno != EINTR) {
      bad_checkpoint("{}: reading at byte {} failed: {}", file_.path(), offset + done,
                     system_message(errno));
    }
  }
}

// A write sets the modification time before it changes a byte, so a check after the read is enough.
void File::Handle::expect_unchanged() const {
  expect_same_contents(file_, identity_of(descriptor_, file_.path()));
}

}  // namespace engram
