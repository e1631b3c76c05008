#include "device/workspace.hpp"

#include <algorithm>
#include <tuple>

#include "base/error.hpp"
#include "base/fork.hpp"

namespace engram {
namespace {

/// A workspace that no call has needed for this many calls is freed. A server's prompts come
/// oftener than that among its decoding steps, so it never allocates again.
constexpr uint64_t kCallsToKeep = 4096;

bool is_oversized(int64_t bytes, int64_t needed) { return bytes > 4 * needed + (1 << 20); }

}  // namespace

Workspace::Workspace(Backend& backend, int64_t bytes)
    : capacity(bytes), arenas(backend), fence(backend.new_fence()) {
  arenas.device.begin_with(bytes);
}

Workspace::~Workspace() {
  if (fence) fence->wait();
}

int64_t Workspace::allocated_bytes() const {
  return arenas.device.allocated_bytes() + arenas.host.allocated_bytes() +
         arenas.pinned.allocated_bytes();
}

CallersWorkspace::CallersWorkspace(Backend& backend, const Tensor& memory, Buffer owner,
                                   int64_t needed)
    : buffer(memory), workspace(backend, 0) {
  if (buffer.place != backend.place()) {
    bad_value("buffer: it is on {}, but the calls run on {}", buffer.place.text(),
              backend.place().text());
  }
  if (!buffer.is_contiguous()) {
    bad_value("buffer: the strides are {}, but it must be contiguous", buffer.strides.text());
  }
  if (buffer.bytes() < buffer_bytes(needed)) {
    bad_value("buffer: it has {} bytes, but calls of this size need {}", buffer.bytes(),
              buffer_bytes(needed));
  }
  const int64_t skipped = -buffer.position() & (kScratchAlignment - 1);
  workspace.capacity = buffer.bytes() - skipped;
  workspace.arenas.device.begin_with({std::move(owner), buffer.data + skipped, workspace.capacity});
}

// A call gets a far larger workspace only if it is the one call in flight. Otherwise small pending
// calls would come to hold all large ones, and each large call would need yet another.
WorkspacePool::Taken::iterator WorkspacePool::best_fit(int64_t bytes, engram_stream stream) {
  // One last used on this stream makes no stream wait for another.
  const auto cost = [&](const Entry& entry) {
    return std::tuple(entry.workspace.capacity < bytes,
                      is_oversized(entry.workspace.capacity, bytes), entry.last_stream != stream,
                      entry.workspace.capacity);
  };
  const auto best = std::ranges::min_element(idle_, {}, cost);
  if (best == idle_.end() || best->workspace.capacity < bytes) return idle_.end();
  if (!is_oversized(best->workspace.capacity, bytes)) return best;
  return leased_ == 0 || best->reserved ? best : idle_.end();
}

WorkspacePool::Taken WorkspacePool::take(int64_t bytes, engram_stream stream) {
  Taken taken;
  {
    const auto lock = brief_lock();
    const auto best = best_fit(bytes, stream);
    if (best != idle_.end()) {
      taken.splice(taken.end(), idle_, best);
      ++leased_;
      return taken;
    }
    // The new one takes the place of one that is a little too small.
    const auto outgrown = std::ranges::find_if(idle_, [&](const Entry& entry) {
      return entry.workspace.capacity < bytes && !is_oversized(bytes, entry.workspace.capacity);
    });
    if (outgrown != idle_.end()) taken.splice(taken.end(), idle_, outgrown);
  }
  const bool reserved = !taken.empty() && taken.front().reserved;
  // A quarter more than before, so that slowly rising sizes seldom allocate.
  if (!taken.empty()) bytes = std::max(bytes, taken.front().workspace.capacity / 4 * 5);
  taken.clear();  // first, so that the old and the new are never held together
  taken.emplace_back(backend_, bytes).reserved = reserved;
  watch(taken.front().workspace.fence);
  const auto lock = brief_lock();
  taken.front().needed_at = clock_;
  ++leased_;
  return taken;
}

void WorkspacePool::give_back(Taken taken, int64_t used_bytes) noexcept {
  Entry& entry = taken.front();
  Taken freed;  // ends after the lock
  const auto lock = brief_lock();
  ++clock_;
  --leased_;
  if (!is_oversized(entry.workspace.allocated_bytes(), used_bytes)) entry.needed_at = clock_;
  idle_.splice(idle_.begin(), taken);
  const auto unneeded = std::ranges::find_if(idle_, [&](const Entry& idle) {
    return !idle.reserved && clock_ - idle.needed_at > kCallsToKeep;
  });
  if (unneeded != idle_.end()) freed.splice(freed.end(), idle_, unneeded);
}

void WorkspacePool::reserve(int64_t bytes, FunctionRef<void(Workspace&)> prepare) {
  Taken taken = take(bytes, nullptr);
  try {
    prepare(taken.front().workspace);
  } catch (...) {
    give_back(std::move(taken), 0);
    throw;
  }
  taken.front().reserved = true;
  give_back(std::move(taken), bytes);
}

void WorkspacePool::watch(const std::shared_ptr<Fence>& fence) {
  if (!fence) return;
  const auto lock = brief_lock();
  const auto ended = std::ranges::find_if(fences_, &std::weak_ptr<Fence>::expired);
  (ended == fences_.end() ? fences_.emplace_back() : *ended) = fence;
}

void WorkspacePool::wait_idle() const noexcept {
  for (size_t i = 0;; ++i) {
    auto lock = brief_lock();
    if (i == fences_.size()) return;
    const std::shared_ptr<Fence> fence = fences_[i].lock();
    lock.unlock();
    if (fence) fence->wait();
  }
}

}  // namespace engram
