#include "device/lease.hpp"

#include <tuple>
#include <utility>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/overlap.hpp"

namespace engram {
namespace {

int64_t planned_bytes(const Context& context, Carve carve) {
  Scratch plan(context.place());
  carve(plan);
  return plan.device_bytes();
}

/// Allocates what a call needs beyond the device's planned bytes.
void carve_once(const Context& context, Workspace& workspace, Carve carve) {
  Scratch scratch(context.place(), &workspace.arenas);
  carve(scratch);
}

}  // namespace

int64_t Reservation::bytes_for(const Context& context, Carve largest) {
  return CallersWorkspace::buffer_bytes(planned_bytes(context, largest));
}

void Reservation::reserve(Context& context, Carve largest, const Tensor& buffer, Buffer owner) {
  const int64_t bytes = planned_bytes(context, largest);
  if (!buffer)
    return context.pool().reserve(
        bytes, [&](Workspace& workspace) { carve_once(context, workspace, largest); });
  auto made =
      std::make_shared<CallersWorkspace>(context.backend(), buffer, std::move(owner), bytes);
  carve_once(context, made->workspace, largest);
  context.pool().watch(made->workspace.fence);
  const auto lock = brief_lock();
  workspace_.swap(made);  // the old one ends after the lock, or with its last graph
  has_workspace_ = true;
}

std::shared_ptr<CallersWorkspace> Reservation::workspace() const {
  if (!has_workspace_) return nullptr;
  const auto lock = brief_lock();
  return workspace_;
}

Lease::Lease(Context& context, Queue queue, Carve carve, const Reservation* reservation)
    : context_(context),
      queue_(queue),
      captured_(context.backend().is_capturing(queue)),
      generation_(fork_generation()),
      scratch_(context.place()),
      staging_(context.backend(), scratch_) {
  if (!captured_) context.faults().poll();
  acquire(planned_bytes(context, carve), reservation);
  try {
    keep_workspace();
    if (!captured_ && workspace_->fence) workspace_->fence->order(queue);
    scratch_ = Scratch(context.place(), &workspace_->arenas);
    carve(scratch_);
  } catch (...) {
    release();
    throw;
  }
}

void Lease::acquire(int64_t bytes, const Reservation* reservation) {
  std::shared_ptr<CallersWorkspace> callers;
  if (reservation != nullptr) callers = reservation->workspace();
  if (callers && bytes <= callers->workspace.capacity && !callers->leased.exchange(true)) {
    callers_ = std::move(callers);
    workspace_ = &callers_->workspace;
  } else if (captured_) {
    private_ = std::make_shared<Workspace>(context_.backend(), bytes);
    workspace_ = private_.get();
  } else {
    pooled_ = context_.pool().take(bytes, queue_.stream);
    workspace_ = &pooled_.front().workspace;
  }
}

void Lease::keep_workspace() const {
  keep(callers_);
  keep(private_);
}

Lease::~Lease() {
  if (generation_ != fork_generation()) {
    // A prefetch may have been half-way through a change to the workspace when this process was
    // forked, so that is never used or freed again.
    std::ignore =
        new (std::nothrow) std::tuple(std::move(pooled_), std::move(callers_), std::move(private_));
    return;
  }
  if (started_) {
    workspace_->side_stream->drop();
  } else if (!captured_ && workspace_->fence) {
    workspace_->fence->record(queue_);
  }
  release();
}

void Lease::release() noexcept {
  if (callers_) callers_->leased = false;
  if (pooled_.empty()) return;
  pooled_.front().last_stream = queue_.stream;
  context_.pool().give_back(std::move(pooled_), scratch_.bytes());
}

void Lease::expect_outside(std::string_view name, const Tensor& tensor) const {
  if (callers_)
    expect_apart(name, tensor, "the buffer that was given to reserve", callers_->buffer);
}

void Lease::start(SideStream::Work work) {
  if (!workspace_->side_stream) workspace_->side_stream = context_.backend().new_side_stream();
  workspace_->side_stream->start(work, queue_);
  started_ = true;
}

void Lease::expect_joinable(Queue queue) const {
  if (context_.backend().is_capturing(queue) != captured_) {
    bad_value("pending: its prefetch was {}, so its second half must be too",
              captured_ ? "captured in a graph" : "made outside a graph");
  }
}

void Lease::join(Queue queue) {
  queue_ = queue;
  keep_workspace();  // this may be another graph
  if (std::exchange(started_, false)) workspace_->side_stream->join(queue);
}

void Lease::finish() {
  if (gave_faults_) context_.faults().note_call();
  if (staging_.finish(queue_)) context_.faults().poll();
}

}  // namespace engram
