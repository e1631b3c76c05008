// The copy is a System V segment that is marked for removal as soon as it is attached. Linux still
// lets others attach to it, and frees it with its last user, so a crash leaks nothing. Unlike a
// file in /dev/shm it cannot be cut short, and a container's small /dev/shm does not limit it.
#include "table/shared_copy.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "table/load.hpp"
#include "table/room.hpp"

namespace engram {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1

[[noreturn]] void fail_system(const char* action) {
  fail(ENGRAM_ERROR_MEMORY, "shared_table: could not {}: {}", action, system_message(errno));
}

/// The files are part of the name, so that a name used for another table gets another copy. They
/// count as they were when opened: that is the version which the rest of the layer came from.
std::string notice_name(const RowRange& range, const std::string& name) {
  std::string identity =
      fmt::format("{} {} {} {}", name.size(), name, range.first_row(), range.rows());
  for (const auto& shard : range.stored().shards) {
    for (int p = 0; p < kPlanes && plane_bytes(range.format(), p) > 0; ++p) {
      const File::Identity& file = shard[p].file->identity();
      identity +=
          fmt::format(" {} {} {} {} {} {} {}", file.device, file.inode, file.size, file.modified,
                      file.status_changed, shard[p].data.offset, plane_bytes(range.format(), p));
    }
  }
  // The 1 is the version of BlockLayout and of Segment, which all users of a copy must agree on.
  return fmt::format("/flash-engram-1-{}-{:016x}", geteuid(), std::hash<std::string>{}(identity));
}

/// Ids are used again, so the rest tells a segment from a later one.
struct Segment {
  int64_t id = -1;
  int64_t bytes = 0;
  int64_t user = 0;
  int64_t created = 0;

  bool operator==(const Segment&) const = default;

  static Segment with_id(int64_t id) {
    shmid_ds status{};
    if (shmctl(static_cast<int>(id), IPC_STAT, &status) != 0) return {};
    return {id, static_cast<int64_t>(status.shm_segsz), status.shm_perm.cuid, status.shm_ctime};
  }
  bool exists() const { return id >= 0 && *this == with_id(id); }
};

/// A small file that names the finished copy. Its lock is held while the copy loads, and ends with
/// the process that holds it; as the segment is named only afterwards, nobody sees half a table.
class Notice {
 public:
  Notice(std::string name, int flags)
      : name_(std::move(name)), descriptor_(shm_open(name_.c_str(), O_RDWR | flags, 0600)) {}
  Notice(const Notice&) = delete;
  Notice& operator=(const Notice&) = delete;

  ~Notice() {
    if (descriptor_ < 0) return;
    if (locked_ && !segment().exists()) shm_unlink(name_.c_str());
    flock(descriptor_, LOCK_UN);  // closing would leave it to a child forked in the meantime
    close(descriptor_);
  }

  bool is_open() const { return descriptor_ >= 0; }
  bool is_ours() const { return status().st_uid == geteuid(); }

  /// A notice that was removed after it was opened is nobody's lock.
  bool try_lock() {
    locked_ = flock(descriptor_, LOCK_EX | LOCK_NB) == 0 && status().st_nlink > 0;
    return locked_;
  }

  Segment segment() const {
    Segment segment;
    return pread(descriptor_, &segment, sizeof segment, 0) == sizeof segment ? segment : Segment{};
  }

  void publish(const Segment& segment) const {
    if (pwrite(descriptor_, &segment, sizeof segment, 0) != sizeof segment) {
      fail_system("write to /dev/shm");
    }
  }

 private:
  struct stat status() const {
    struct stat status {};
    fstat(descriptor_, &status);
    return status;
  }

  std::string name_;
  int descriptor_;
  bool locked_ = false;
};

/// Attaches at a huge page's boundary, within a range reserved for it. Null if the segment is gone.
Buffer attach(const Segment& segment, const std::string& name) {
  const int64_t reserved = segment.bytes + 2 * kHugePage;
  void* range = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) return nullptr;
  Buffer owner(range, [reserved, name](void* start) {
    munmap(start, reserved);
    Notice notice(name, 0);
    if (notice.is_open()) notice.try_lock();  // the last user removes it
  });
  void* start = static_cast<uint8_t*>(range) + (-reinterpret_cast<uintptr_t>(range) % kHugePage);
  if (shmat(static_cast<int>(segment.id), start, SHM_REMAP) != start) return nullptr;
  madvise(start, segment.bytes, MADV_HUGEPAGE);
  return {owner, start};
}

/// Most systems give shared memory huge pages only on this request, which needs one page to be
/// there. It is cheapest before the rest are. Small pages work too.
void make_huge(uint8_t* start, int64_t bytes) {
  for (uint8_t* page = start - reinterpret_cast<uintptr_t>(start) % kHugePage; page < start + bytes;
       page += kHugePage) {
    madvise(page, 1, MADV_POPULATE_WRITE);
    madvise(page, kHugePage, kCollapse);
  }
}

Buffer create(const RowRange& range, const TableOptions& options, const Notice& notice,
              const std::string& name) {
  const int64_t bytes = std::max<int64_t>(1, BlockLayout(range.format(), range.rows()).bytes());
  expect_room(range.bytes(), available_host_bytes(), "host memory", options);
  const int id = shmget(IPC_PRIVATE, bytes, IPC_CREAT | 0600);
  if (id < 0) fail_system("create shared memory of the table's size (see kernel.shmmax)");
  Buffer copy = attach({id, bytes}, name);
  shmctl(id, IPC_RMID, nullptr);
  if (!copy) fail(ENGRAM_ERROR_MEMORY, "shared_table: could not map {} bytes", bytes);
  load_to_host(range, static_cast<uint8_t*>(copy.get()), options, make_huge);
  notice.publish(Segment::with_id(id));
  return copy;
}

}  // namespace

Buffer shared_host_copy(const RowRange& range, const TableOptions& options) {
  const std::string name = notice_name(range, options.shared_name);
  for (;; usleep(20'000)) {
    Notice notice(name, O_CREAT);
    if (!notice.is_open()) fail_system("open a file in /dev/shm");
    if (!notice.is_ours()) bad_value("shared_table: /dev/shm{} belongs to another user", name);
    if (notice.try_lock()) {
      const Segment segment = notice.segment();
      Buffer copy = segment.exists() ? attach(segment, name) : nullptr;
      if (copy) {
        options.progress.report(range.bytes(), range.bytes());
        return copy;
      }
      notice.publish({});  // the new segment may get the old one's id
      return create(range, options, notice, name);
    }
    options.progress.report(0, range.bytes());
  }
}

}  // namespace engram
