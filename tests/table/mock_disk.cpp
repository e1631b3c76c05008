// Stands in for five functions of libc and liburing, and passes their calls on when no mock exists.
#include "mock_disk.hpp"

#include <dlfcn.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <span>

namespace engram {
namespace {

std::atomic<MockDisk*> active = nullptr;

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

ssize_t refuse(int64_t error) {
  errno = static_cast<int>(error);
  return -1;
}

}  // namespace

MockDisk::MockDisk(Answer answer) : answer_(std::move(answer)) { active = this; }
MockDisk::~MockDisk() { active = nullptr; }

int64_t MockDisk::serve(const Read& read) {
  {
    const std::lock_guard lock(mutex_);
    reads_.push_back(read);
  }
  return answer_(read);
}

std::vector<MockDisk::Read> MockDisk::reads() const {
  const std::lock_guard lock(mutex_);
  return reads_;
}

// The labels give these the libraries' names, without a clash with their headers.
ssize_t mock_pread(int file, void* to, size_t bytes, off_t offset) asm("pread");
ssize_t mock_preadv(int file, const iovec* to, int count, off_t offset) asm("preadv");
ssize_t mock_preadv2(int file, const iovec* to, int count, off_t offset, int flags) asm("preadv2");
ssize_t mock_copy(pid_t process, const iovec* from, size_t from_count, const iovec* to,
                  size_t to_count, size_t flags) asm("process_vm_writev");
int mock_ring(unsigned entries, void* ring, unsigned flags) asm("io_uring_queue_init");

ssize_t mock_pread(int file, void* to, size_t bytes, off_t offset) {
  const iovec one{to, bytes};
  return mock_preadv(file, &one, 1, offset);
}

ssize_t mock_preadv(int file, const iovec* to, int count, off_t offset) {
  static auto* const real = original<decltype(mock_preadv)>("preadv");
  MockDisk* disk = active;
  if (disk == nullptr) return real(file, to, count, offset);
  int64_t bytes = 0;
  for (const iovec& part : std::span(to, count)) bytes += static_cast<int64_t>(part.iov_len);
  int64_t left = disk->serve({offset, bytes});
  if (left < 0) return refuse(-left);
  std::vector<iovec> parts(to, to + count);
  for (iovec& part : parts) {
    part.iov_len = std::min<size_t>(part.iov_len, left);
    left -= static_cast<int64_t>(part.iov_len);
  }
  return real(file, parts.data(), count, offset);
}

ssize_t mock_preadv2(int file, const iovec* to, int count, off_t offset, int flags) {
  static auto* const real = original<decltype(mock_preadv2)>("preadv2");
  return active == nullptr ? real(file, to, count, offset, flags) : refuse(EOPNOTSUPP);
}

ssize_t mock_copy(pid_t process, const iovec* from, size_t from_count, const iovec* to,
                  size_t to_count, size_t flags) {
  static auto* const real = original<decltype(mock_copy)>("process_vm_writev");
  const MockDisk* disk = active;
  if (disk != nullptr && !disk->has_page_cache) return refuse(EPERM);
  return real(process, from, from_count, to, to_count, flags);
}

int mock_ring(unsigned entries, void* ring, unsigned flags) {
  static auto* const real = original<decltype(mock_ring)>("io_uring_queue_init");
  return active == nullptr ? real(entries, ring, flags) : -ENOSYS;
}

}  // namespace engram
