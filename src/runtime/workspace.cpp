#include "runtime/workspace.hpp"

#include <algorithm>
#include <tuple>

#include "base/fork.hpp"

namespace engram {

std::shared_ptr<Workspace> WorkspacePool::take(engram_stream stream) {
  {
    const auto lock = brief_lock();
    if (!idle_.empty()) {
      // One last used on this stream makes no stream wait for another.
      const auto same = std::find_if(idle_.rbegin(), idle_.rend(),
                                     [&](const auto& idle) { return idle->last_stream == stream; });
      if (same != idle_.rend()) std::swap(*same, idle_.back());
      std::shared_ptr<Workspace> workspace = std::move(idle_.back());
      idle_.pop_back();
      return workspace;
    }
    idle_.reserve(++made_);  // so that giving it back cannot fail
  }
  return std::make_shared<Workspace>(backend_);
}

WorkspacePool::Lease::Lease(WorkspacePool& pool, const std::shared_ptr<const void>& owner,
                            Queue queue)
    : pool_(pool),
      queue_(queue),
      captured_(pool.backend_.is_capturing(queue)),
      generation_(fork_generation()) {
  if (captured_) {
    workspace_ = std::make_shared<Workspace>(pool.backend_);
    workspace_->owner = owner;
    pool.backend_.keep_with_capture(workspace_, queue);
  } else {
    workspace_ = pool.take(queue.stream);
    workspace_->staging.clear();
    workspace_->lane->begin(queue);
  }
}

WorkspacePool::Lease::~Lease() {
  if (generation_ != fork_generation()) {
    // A prefetch's thread may have been half-way through a change to it, so it is never used or
    // freed again.
    std::ignore = new (std::nothrow) std::shared_ptr(std::move(workspace_));
    return;
  }
  if (captured_) return;
  workspace_->lane->end(queue_);
  workspace_->last_stream = queue_.stream;
  const auto lock = brief_lock();
  pool_.idle_.push_back(std::move(workspace_));
}

}  // namespace engram
