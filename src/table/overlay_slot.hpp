#pragma once

#include <mutex>

#include "description/overlay.hpp"
#include "device/lease.hpp"
#include "table/overlay_index.hpp"

namespace engram {

/// The overlay that a table has now, on its device. Any thread may use it.
///
/// A call keeps the overlay that it began with. CUDA is the exception, since a graph must see later
/// changes: its kernels read a word of device memory that points to the current one.
class OverlaySlot {
 public:
  /// A call holds this until its rows are fetched.
  struct Use {
    OverlayView view;
    std::shared_ptr<const void> owner;
  };

  /// `own` is the checkpoint's, which stays under whatever is set.
  OverlaySlot(Backend& device, TableIdentity table, Overlay own);

  const TableIdentity& table() const { return table_; }

  bool is_set() const { return is_set_; }

  /// In the queue's order, and complete on return. If it throws, nothing has changed.
  void set(std::span<const Overlay> overlays, Queue queue);

  /// A call that, begun without an overlay, could not take one later says why in `obstacle`. While
  /// a graph of such a call lives, set() refuses.
  Use use(const Lease& lease, const char* obstacle = nullptr) const;

 private:
  struct Block {
    Buffer memory;
    OverlayView view;
  };

  std::shared_ptr<const Block> upload(const MergedOverlay& merged, Queue queue) const;
  std::shared_ptr<const Block> exchange(std::shared_ptr<const Block> block);

  Backend& device_;
  TableIdentity table_;
  Overlay own_;
  Buffer word_;  // on CUDA

  std::atomic<bool> is_set_ = false;
  std::shared_ptr<const Block> current_;         // under brief_lock, like the next
  mutable std::weak_ptr<const char*> obstacle_;  // graphs own it

  // On CUDA. Nothing short of a wait for the whole device, which would spoil another thread's
  // capture, tells that no other stream's kernel has just read the word. So the block that it
  // pointed to stays until the next change.
  std::mutex changing_;
  std::shared_ptr<const Block> retired_;
};

}  // namespace engram
