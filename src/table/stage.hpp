#pragma once

#include <atomic>

#include "table/gatherer.hpp"
#include "table/layout.hpp"

namespace engram {

/// The buffers through which up to `capacity` rows reach a GPU: the ids come down, the host gathers
/// into pinned memory, and one copy for each block takes the rows over. On CUDA all of that is
/// queued. Copying one part while gathering the next is slower: each part costs a host task.
class Stage {
 public:
  Stage(GatheringTable& table, int64_t capacity);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  int64_t capacity() const { return std::ssize(tickets_) - 1; }

  RowRequest gather(IntArray ids, int64_t count, Queue queue);

 private:
  bool is_queued() const { return device_.place().memory == ENGRAM_MEMORY_CUDA; }
  BlockLayout layout_for(int64_t count) const;
  void read(int32_t id_bytes, int64_t count);

  template <int32_t kIdBytes>
  static void queued_read(void* ticket);

  GatheringTable& table_;
  Memory& device_;
  std::unique_ptr<RowReader> reader_;
  // A queued task runs after later calls were made, and again in each replay of a graph, so its
  // context may never change. The task for n rows gets &tickets_[n], which says whose and how many.
  std::vector<Stage*> tickets_;
  std::atomic<int> threads_ = 1;
  RowView device_view_;  // belongs to the caller
  RowView host_view_;    // belongs to the task
  uint32_t* host_failed_ = nullptr;
  Buffer ids_;
  Buffer host_rows_;
  Buffer failed_;
  // Last, and so freed first: that waits for the copies, and with them for the tasks before them.
  std::vector<Buffer> blocks_;
};

}  // namespace engram
