#pragma once

#include <atomic>

#include "core/background.hpp"
#include "table/gatherer.hpp"
#include "table/layout.hpp"

namespace engram {

/// The buffers through which up to `capacity` rows reach a GPU: the ids come down, the host gathers
/// into pinned memory, and copies take the rows over. On CUDA all of that is queued, and a large
/// batch goes in parts, so that one is copied while the next is gathered.
class Stage {
 public:
  Stage(GatheringTable& table, int64_t capacity);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  int64_t capacity() const { return std::ssize(tickets_) - 1; }

  RowRequest gather(IntArray ids, int64_t count, Queue queue);

 private:
  struct Job {
    int32_t id_bytes = 0;
    int64_t count = 0;
    int64_t parts = 1;

    int64_t first_row(int64_t part) const { return count * part / parts; }
  };

  bool is_queued() const { return device_.place().memory == ENGRAM_MEMORY_CUDA; }
  BlockLayout layout_for(int64_t count) const;
  int64_t parts_for(int64_t count) const;

  void queue_parts(const Job& job, Queue queue);
  void upload_blocks(int64_t count, Queue queue);
  void read_part(int64_t part);

  // The queued tasks. Each returns when one more part is in pinned memory.
  template <int32_t kIdBytes, bool kInParts>
  static void first_part(void* ticket);
  static void next_part(void* context);

  /// The background's task. Its context, like that of next_part, is the stage.
  static void read_later_parts(void* context);

  GatheringTable& table_;
  Memory& device_;
  std::unique_ptr<RowReader> reader_;
  // A queued task runs after later calls were made, and again in each replay of a graph, so its
  // context may never change. The task for n rows gets &tickets_[n], which says whose and how many.
  std::vector<Stage*> tickets_;
  std::atomic<int> threads_ = 1;
  RowView device_view_;  // belongs to the caller

  // These belong to the tasks.
  Job job_;
  RowView host_view_;
  int64_t parts_taken_ = 0;
  std::atomic<int32_t> parts_read_ = 0;
  bool in_background_ = false;
  Background background_;

  uint32_t* host_failed_ = nullptr;
  Buffer ids_;
  Buffer host_rows_;
  Buffer failed_;
  // Last, and so freed first: that waits for the copies, and with them for the tasks before them.
  std::vector<Buffer> blocks_;
};

}  // namespace engram
