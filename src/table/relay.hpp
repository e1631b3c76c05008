// Brings many rows of a host table to a GPU, faster than either side can alone.
//
// A kernel that reads random rows over the bus misses its address translation on each. The host's
// threads are faster, and a kernel reads what they have packed at the link's full speed. So one
// kernel posts the ids in a mailbox, and threads that watch it gather chunks of rows from the front
// into a staging buffer and flag them. The kernel copies the flagged chunks, and meanwhile *steals*
// chunks from the back, reading those in place.
//
// It never depends on the host: with the threads asleep or their cores taken, it steals them all.
// And the host needs no word of a launch, so all this holds in a replayed graph.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "device/memory.hpp"
#include "formats/rows.hpp"
#include "table/relay_mailbox.hpp"

namespace engram {

/// One request, with every address as the GPU sees it.
struct RelayRequest {
  const RowView& table;
  const RowView& staged;
  const RowView& out;  // its row first + i gets row ids[first + i] of the table, if that is held
  IntArray ids;
  int64_t first;
  int32_t count;
  RelayMailbox* mailbox;
  RelayLock* lock;
  RelayTicket* ticket;
};

/// The GPU's side, which a Memory that can map the host's may implement too.
class RelayKernels {
 public:
  virtual ~RelayKernels() = default;
  virtual void relay(const RelayRequest& request, Queue queue) = 0;
};

/// The host's side, for one table. Any thread may use it.
class Relay {
 public:
  /// The two views are the same rows, of one block and fewer than 2^32, on the host and the GPU.
  Relay(const RowView& rows, const RowView& mapped_rows, Memory& device, RelayKernels& kernels);
  ~Relay();
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;

  /// Queues the gather of out.rows rows. `ticket` is scratch for a RelayTicket.
  void gather(IntArray ids, const RowView& out, Address ticket, Queue queue);

  /// What the host's threads have done so far.
  int64_t rows_gathered() const { return rows_gathered_; }
  double seconds_spent() const { return seconds_spent_; }

 private:
  struct Watcher {
    std::mutex mutex;
    std::condition_variable alarm;
    std::thread thread;
  };

  void start();
  void watch();
  void serve(uint64_t request) noexcept;
  RelayMailbox& mailbox() const { return *static_cast<RelayMailbox*>(memory_.get()); }

  const RowView& rows_;
  const RowView& mapped_rows_;
  Memory& device_;
  RelayKernels& kernels_;
  uint32_t generation_;

  // Made by the first gather.
  std::once_flag started_;
  Buffer memory_;  // the mailbox, then the staging buffer
  Buffer mapping_;
  Buffer lock_;
  RowView staged_;
  RowView mapped_staged_;
  std::unique_ptr<Watcher> watcher_;

  std::atomic<int> threads_ = 1;
  std::atomic<bool> expects_request_ = false;
  std::atomic<bool> stops_ = false;
  std::atomic<int64_t> rows_gathered_ = 0;
  std::atomic<double> seconds_spent_ = 0;
};

}  // namespace engram
