#include "base/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.hpp"

namespace engram {

// O_NONBLOCK keeps the opening of a pipe from waiting; it means nothing to a regular file.
File::File(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) {
    const int error = errno;
    fail(error == ENOENT || error == ENOTDIR ? ENGRAM_ERROR_NOT_FOUND : ENGRAM_ERROR_CHECKPOINT,
         "{}: {}", path_, system_message(error));
  }
  const auto refuse = [&](const std::string& cause) {
    close(descriptor_);
    bad_checkpoint("{}: {}", path_, cause);
  };
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) refuse(system_message(errno));
  if (!S_ISREG(status.st_mode)) refuse("this is not a regular file");
  fcntl(descriptor_, F_SETFL, 0);  // io_uring would refuse to wait for the disk
  size_ = status.st_size;
  if (size_ == 0) return;
  void* mapping = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (mapping == MAP_FAILED) refuse("could not be mapped: " + system_message(errno));
  mapping_ = static_cast<uint8_t*>(mapping);
}

File::~File() {
  if (mapping_ != nullptr) munmap(mapping_, size_);
  close(descriptor_);
}

void File::expect_random_reads() const { posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM); }

void File::read(void* to, int64_t offset, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<uint8_t*>(to) + done, bytes - done, offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      bad_checkpoint("{}: the file was cut short: it had {} bytes, and now has none at {}", path_,
                     size_, offset + done);
    } else if (errno != EINTR) {
      bad_checkpoint("{}: reading at byte {} failed: {}", path_, offset + done,
                     system_message(errno));
    }
  }
}

}  // namespace engram
