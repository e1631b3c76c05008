// The memory of one call in flight. Calls share nothing else that changes, which is what lets
// threads, pending prefetches and captured graphs use one layer side by side.
#pragma once

#include <atomic>
#include <list>

#include "base/function_ref.hpp"
#include "device/backend.hpp"
#include "device/scratch.hpp"

namespace engram {

struct Workspace {
  /// With `bytes` of the device's memory. What no plan foresaw, such as the copy of a strided
  /// array, is added as calls need it.
  Workspace(Backend& backend, int64_t bytes);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  int64_t allocated_bytes() const;

  int64_t capacity;  // the most that a call's plan may ask for
  Arenas arenas;
  std::shared_ptr<Fence> fence;             // behind its last eager call; may be null
  std::unique_ptr<SideStream> side_stream;  // made by the first prefetch
};

/// A workspace in the caller's memory. The eager calls and the graphs that fit it all use it, and
/// the caller runs them one at a time.
struct CallersWorkspace {
  /// `owner` keeps the buffer alive, if the caller gave one.
  CallersWorkspace(Backend& backend, const Tensor& memory, Buffer owner, int64_t needed);

  /// The buffer that a plan of `bytes` needs, wherever it starts.
  static int64_t buffer_bytes(int64_t bytes) { return bytes + kScratchAlignment; }

  Tensor buffer;
  Workspace workspace;
  std::atomic<bool> leased = false;  // to a call that has not returned, or to a pending one
};

/// The library's own workspaces. A call gets the smallest that fits it, and one that calls have
/// long had no need of is freed, so the memory follows the load. Any thread may use a pool.
class WorkspacePool {
 public:
  struct Entry {
    Entry(Backend& backend, int64_t bytes) : workspace(backend, bytes) {}

    Workspace workspace;
    engram_stream last_stream = nullptr;
    uint64_t needed_at = 0;  // the pool's clock when a call last used much of it
    bool reserved = false;   // then it stays
  };

  /// A list of one entry. Moving it between lists cannot fail.
  using Taken = std::list<Entry>;

  explicit WorkspacePool(Backend& backend) : backend_(backend) {}

  Taken take(int64_t bytes, engram_stream stream);
  void give_back(Taken taken, int64_t used_bytes) noexcept;

  /// Keeps one workspace of this size for good, which `prepare` may add to.
  void reserve(int64_t bytes, FunctionRef<void(Workspace&)> prepare);

  /// Makes wait_idle() cover a workspace that is not the pool's.
  void watch(const std::shared_ptr<Fence>& fence);

  /// Waits for all eager calls that have returned.
  void wait_idle() const noexcept;

 private:
  Taken::iterator best_fit(int64_t bytes, engram_stream stream);

  Backend& backend_;
  // All under brief_lock.
  std::list<Entry> idle_;
  std::vector<std::weak_ptr<Fence>> fences_;
  uint64_t clock_ = 0;  // counts calls
  int64_t leased_ = 0;
};

}  // namespace engram
