#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "table/held_rows.hpp"

namespace engram {

/// The ids of rows that will be wanted, and the thread that reads them ahead, oldest first. Any
/// thread may use it. A forked child starts with an empty one.
///
/// The thread exists only while there is advice. It is not one of the pool's, where its waits for
/// the disk would hold up prefetches.
class AdviceQueue {
 public:
  /// 8 MiB of ids: 65,536 tokens of Qwen.
  static constexpr int64_t kCapacity = 1 << 20;
  static constexpr int64_t kBatch = 1024;

  /// Reads up to kBatch rows, and gives the number of those that failed. If it throws, all did.
  using Read = std::function<int64_t(std::span<const int64_t>)>;

  /// While one exists, no batch begins: a lookup has the disk to itself.
  class Pause {
   public:
    explicit Pause(AdviceQueue& queue) : queue_(queue) { queue_.add_pauses(1); }
    ~Pause() { queue_.add_pauses(-1); }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    AdviceQueue& queue_;
  };

  explicit AdviceQueue(Read read) : read_(std::move(read)) {}

  /// Waits for one batch at most.
  ~AdviceQueue();
  AdviceQueue(const AdviceQueue&) = delete;
  AdviceQueue& operator=(const AdviceQueue&) = delete;

  /// Takes the ids that are held. What finds no room, no memory or no thread is dropped.
  void push(IntArray ids, int64_t count, const HeldRows& held) noexcept;

  /// Rows that wait or are being read.
  int64_t pending() const;
  int64_t dropped() const { return dropped_; }

 private:
  using Batches = std::list<std::vector<int64_t>>;  // which move without allocating

  bool add(std::span<const int64_t> ids);
  void add_pauses(int count);
  void start_thread();
  void serve();
  void forget_parent();

  Read read_;
  std::atomic<int64_t> dropped_ = 0;
  // All under brief_lock.
  Batches batches_;
  int64_t pending_ = 0;
  int64_t used_ = 0;  // of kCapacity: the ids, and what their batches take beside them
  int pauses_ = 0;
  bool served_ = false;
  std::unique_ptr<std::thread> thread_;  // may have ended
  uint32_t generation_ = 0;
};

}  // namespace engram
