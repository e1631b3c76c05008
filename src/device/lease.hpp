#pragma once

#include "base/function_ref.hpp"
#include "device/context.hpp"
#include "device/staging.hpp"

namespace engram {

/// Takes a call's arrays from a Scratch. It runs twice: to plan the bytes, and to carve them.
using Carve = FunctionRef<void(Scratch&)>;

/// The scratch that a caller has set aside for one object's calls. Any thread may use it.
class Reservation {
 public:
  /// The size of a caller's buffer.
  static int64_t bytes_for(const Context& context, Carve largest);

  /// Allocates all that the largest call needs. The device's memory is `buffer`, if that is
  /// present, and otherwise a workspace that the pool then keeps.
  void reserve(Context& context, Carve largest, const Tensor& buffer, Buffer owner);

  /// Null unless the caller gave a buffer.
  std::shared_ptr<CallersWorkspace> workspace() const;

 private:
  std::atomic<bool> has_workspace_ = false;
  std::shared_ptr<CallersWorkspace> workspace_;  // under brief_lock
};

/// One call on its device, from its first check to its results: the use of a workspace.
///
/// An eager call gets one of the pool's, behind that workspace's fence. A call that is being
/// captured gets one that lives and ends with its graph, so that no other call can disturb a
/// replay. The caller's own workspace takes the place of both, if the call fits it.
class Lease {
 public:
  /// First throws what earlier calls left in the context's faults.
  Lease(Context& context, Queue queue, Carve carve, const Reservation* reservation = nullptr);
  ~Lease();
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  Context& context() const { return context_; }
  Queue queue() const { return queue_; }
  bool is_captured() const { return captured_; }

  /// For kernels that may record a fault.
  Address faults() {
    gave_faults_ = true;
    return context_.faults().address();
  }

  /// For more arrays, after those that were planned.
  Scratch& scratch() { return scratch_; }
  Staging& staging() { return staging_; }

  /// A graph that captures this call keeps `object` alive.
  void keep(const std::shared_ptr<const void>& object) const {
    if (captured_ && object) context_.backend().keep_with_capture(object, queue_);
  }

  /// Throws if an array of the call lies in the caller's workspace.
  void expect_outside(std::string_view name, const Tensor& tensor) const;

  /// Runs `work` beside what the queue gets next, until join().
  void start(SideStream::Work work);

  /// Throws, and leaves the work started, if the call cannot go on in this queue.
  void expect_joinable(Queue queue) const;

  /// The rest of the call runs on `queue`, after the started work. Throws what that threw.
  void join(Queue queue);

  /// Delivers the staged outputs. If that waits for the device, the call's own fault is thrown now.
  void finish();

 private:
  void acquire(int64_t bytes, const Reservation* reservation);
  void keep_workspace() const;
  void release() noexcept;

  Context& context_;
  Queue queue_;
  bool captured_;
  bool started_ = false;
  bool gave_faults_ = false;
  uint32_t generation_;
  // One of these three holds the workspace.
  WorkspacePool::Taken pooled_;
  std::shared_ptr<CallersWorkspace> callers_;
  std::shared_ptr<Workspace> private_;
  Workspace* workspace_ = nullptr;
  Scratch scratch_;
  Staging staging_;
};

}  // namespace engram
