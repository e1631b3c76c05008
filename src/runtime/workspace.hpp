// The scratch of one call in flight. Calls share nothing else that changes, which is what lets
// threads, pending prefetches and captured graphs use one layer side by side.
#pragma once

#include <vector>

#include "backends/interface/backend.hpp"
#include "ops/content_check.hpp"
#include "runtime/staging.hpp"
#include "table/table.hpp"

namespace engram {

struct Workspace {
  explicit Workspace(Backend& backend) : staging(backend), lane(backend.new_side_stream()) {}

  std::shared_ptr<const void> owner;  // in a graph: what the members below refer to
  engram_stream last_stream = nullptr;
  Staging staging;
  ContentCheck check;
  Scratch scratch;
  std::unique_ptr<Pass> pass;            // a layer's; made at the first use
  std::unique_ptr<Gatherer> gatherer;    // likewise
  std::unique_ptr<Operators> operators;  // the operators' pool's; likewise
  std::unique_ptr<SideStream> lane;
};

/// Any thread may use a pool.
class WorkspacePool {
 public:
  /// The use of a workspace by one call.
  class Lease {
   public:
    /// A call that is being captured gets a workspace that lives and ends with its graph, so that
    /// no other call can disturb a replay. That workspace keeps `owner` alive.
    Lease(WorkspacePool& pool, const std::shared_ptr<const void>& owner, Queue queue);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    Workspace* operator->() const { return workspace_.get(); }
    Workspace& operator*() const { return *workspace_; }
    bool is_captured() const { return captured_; }
    Queue queue() const { return queue_; }

    /// The rest of the call runs on another queue.
    void move_to(Queue queue) { queue_ = queue; }

   private:
    WorkspacePool& pool_;
    Queue queue_;
    bool captured_;
    uint32_t generation_;
    std::shared_ptr<Workspace> workspace_;
  };

  explicit WorkspacePool(Backend& backend) : backend_(backend) {}

 private:
  std::shared_ptr<Workspace> take(engram_stream stream);

  Backend& backend_;
  std::vector<std::shared_ptr<Workspace>> idle_;  // under brief_lock
  size_t made_ = 0;                               // likewise
};

}  // namespace engram
