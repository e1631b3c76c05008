#include "table/advice_queue.hpp"

#include <array>
#include <chrono>
#include <tuple>
#include <utility>

#include "base/fork.hpp"

namespace engram {
namespace {

/// A batch's list node and allocations, counted in ids.
constexpr int64_t kBatchOverhead = 8;

/// About one read. The thread polls, because a condition variable is not safe across a fork.
constexpr std::chrono::microseconds kPauseStep(100);

}  // namespace

AdviceQueue::~AdviceQueue() {
  Batches unread;
  auto lock = brief_lock();
  forget_parent();
  unread.swap(batches_);
  lock.unlock();
  if (thread_) thread_->join();
}

void AdviceQueue::forget_parent() {
  if (std::exchange(generation_, fork_generation()) == fork_generation()) return;
  std::ignore = thread_.release();  // a child can neither join nor detach it
  batches_.clear();
  pending_ = used_ = pauses_ = 0;
  served_ = false;
}

void AdviceQueue::add_pauses(int count) {
  const auto lock = brief_lock();
  forget_parent();
  pauses_ += count;
}

int64_t AdviceQueue::pending() const {
  const auto lock = brief_lock();
  return generation_ == fork_generation() ? pending_ : 0;
}

void AdviceQueue::push(IntArray ids, int64_t count, const HeldRows& held) noexcept {
  std::array<int64_t, kBatch> batch;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  bool has_room = true;
  for (int64_t i = 0; i < count;) {
    int64_t size = 0;
    for (; i < count && size < kBatch; ++i) {
      if (held.holds(ids[i])) batch[size++] = ids[i];
    }
    has_room = has_room && (size == 0 || add(std::span(batch).first(size)));
    if (!has_room) dropped_ += size;
  }
}

bool AdviceQueue::add(std::span<const int64_t> ids) {
  Batches one;
  try {
    one.emplace_back(ids.begin(), ids.end());
  } catch (const std::bad_alloc&) {
    return false;
  }
  auto lock = brief_lock();
  forget_parent();
  if (used_ + std::ssize(ids) + kBatchOverhead > kCapacity) return false;
  used_ += std::ssize(ids) + kBatchOverhead;
  pending_ += std::ssize(ids);
  batches_.splice(batches_.end(), one);
  if (std::exchange(served_, true)) return true;
  lock.unlock();
  start_thread();
  return true;
}

void AdviceQueue::start_thread() {
  std::unique_ptr<std::thread> thread;
  Batches unread;
  try {
    thread = std::make_unique<std::thread>([this] { serve(); });
  } catch (const std::exception&) {
    const auto lock = brief_lock();
    unread.swap(batches_);
    dropped_ += std::exchange(pending_, 0);
    used_ = 0;
    served_ = false;
    return;
  }
  // A new thread waits for this swap before it may end, so the old one is past its last batch.
  auto lock = brief_lock();
  thread_.swap(thread);
  lock.unlock();
  if (thread) thread->join();
}

void AdviceQueue::serve() {
  for (Batches one;; one.clear()) {
    auto lock = brief_lock();
    while (pauses_ > 0 || !thread_ || thread_->get_id() != std::this_thread::get_id()) {
      lock.unlock();
      std::this_thread::sleep_for(kPauseStep);
      lock.lock();
    }
    if (batches_.empty()) {
      served_ = false;
      return;
    }
    one.splice(one.end(), batches_, batches_.begin());
    lock.unlock();
    const int64_t size = std::ssize(one.front());
    try {
      dropped_ += read_(one.front());
    } catch (const std::exception&) {
      dropped_ += size;
    }
    lock.lock();
    pending_ -= size;
    used_ -= size + kBatchOverhead;
  }
}

}  // namespace engram
