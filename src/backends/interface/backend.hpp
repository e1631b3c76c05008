// What a device provides. The runtime has checked every shape and type, and the contents of arrays
// that were on the host; what arrives here is contiguous, aligned for its element type, not empty,
// and in the device's memory. A GPU checks contents itself, as batch/fault.hpp describes.
#pragma once

#include <memory>

#include "base/error.hpp"
#include "device/memory.hpp"
#include "onnx_ops/kernels.hpp"
#include "ops/layer_plan.hpp"

namespace engram {

/// A call's rows before the projection: in a table, or already dequantized by the caller.
struct RowSource {
  RowRequest request;
  Address rows;  // [tokens, embed_width] in the layer's dtype; if present, in place of `request`
};

/// The hidden state of one call, in the layer's dtype.
struct Activations {
  Address hidden;  // [tokens, streams, width]
  Address out;     // like hidden, and may be hidden
  Address gates;   // [tokens, streams] float32, optional; zero where masked or passed through
};

/// The slots that a reset, fork or rollback writes.
struct SlotEdit {
  StateView state;
  int64_t count = 0;
  IntArray slots;  // [count]; an entry is skipped if the state skips it, or its fork source
  IntArray with;   // [count]: a fork's sources, or a rollback's counts
};

/// A layer's kernels, with the scratch of one call. It serves one call at a time; its scratch
/// grows as needed, and no method allocates for a size that it has seen or reserved.
class Pass {
 public:
  virtual ~Pass() = default;

  virtual void reserve(int64_t tokens, int64_t sequences, Queue queue) = 0;

  /// row_ids: [tokens, heads] int64; kNoRow for a token that passes through.
  virtual void hash(const Batch& batch, Address row_ids, Queue queue) = 0;

  /// out: [count, row_width] in the layer's dtype. The request has ids or is gathered; if it has
  /// both, the ids are there only to be checked.
  virtual void lookup(const RowRequest& request, int64_t count, Address out, Queue queue) = 0;

  /// Before a project() that runs on a lane, on the caller's queue: takes the slot stamps where a
  /// later write to a slot cannot overtake them.
  virtual void note_slots(const Batch& /*batch*/, Queue /*queue*/) {}

  /// Fetches and projects into the scratch. Leaves the state alone. With ids or gathered rows it
  /// does not read the state either, unless it is on a GPU.
  virtual void project(const Batch& batch, const RowSource& source, Queue queue) = 0;

  /// The gate and the convolution for the last project(), and the update of the state. Keys and
  /// sums may be wider than the layer's dtype, but the value is rounded to it, as a slot holds it.
  /// A GPU passes a sequence through, as kStaleSlot, if its slot_stamp changed since project().
  virtual void finish(const Batch& batch, const Activations& activations, Queue queue) = 0;

  virtual void forward(const Batch& batch, const RowSource& source, const Activations& activations,
                       Queue queue) {
    project(batch, source, queue);
    finish(batch, activations, queue);
  }

  virtual void reset(const SlotEdit& edit, Queue queue) = 0;
  virtual void fork(const SlotEdit& edit, Queue queue) = 0;
  virtual void rollback(const SlotEdit& edit, Queue queue) = 0;
};

/// A layer's dense weights on a device. Any thread may use it; it outlives its passes.
class DeviceLayer {
 public:
  virtual ~DeviceLayer() = default;

  virtual std::unique_ptr<Pass> new_pass() = 0;

  /// Waits for the queue, and gives and forgets the first fault that a kernel recorded.
  virtual Fault take_fault(Queue /*queue*/) { return {}; }
};

/// Orders the uses of one workspace, and runs its prefetch beside the caller's work.
class SideStream {
 public:
  struct Work {
    void (*run)(void* context, Queue queue);
    void* context;  // alive until join() returns
  };

  virtual ~SideStream() = default;

  /// What the queue gets between these two runs after all that the lane's earlier users queued.
  virtual void begin(Queue /*queue*/) {}
  virtual void end(Queue /*queue*/) noexcept {}

  /// Runs work after what the queue holds so far, and beside what it gets next.
  virtual void start(Work work, Queue queue) { work.run(work.context, queue); }

  /// The queue's later work waits for the started work. Throws what that threw.
  virtual void join(Queue /*queue*/) {}
};

struct MixerSetup {
  const MixerDescription& description;  // alive only during Backend::new_layer
  const LayerConstants& constants;      // outlives the DeviceLayer
  bool fp8_projection;                  // the caller chose speed over the accuracy bounds
  int threads;
};

class Backend : public Memory {
 public:
  /// As the `device` argument spells it.
  virtual std::string name() const = 0;

  virtual std::unique_ptr<DeviceLayer> new_layer(const MixerSetup& setup) = 0;
  virtual std::unique_ptr<Operators> new_operators() = 0;
  virtual std::unique_ptr<SideStream> new_side_stream() = 0;

  /// to: [count, row_bytes], each row's planes side by side; zeros for ids that the view lacks.
  /// Only a GPU is asked, and only for a table that its kernels read in place.
  virtual void copy_rows(const RowView& /*view*/, IntArray /*ids*/, int64_t /*count*/,
                         Address /*to*/, Queue /*queue*/) {
    bad_value(R"(table: on {}, stored rows come only from "host" or "disk")", name());
  }

  /// Whether the queue's work is being recorded into a graph.
  virtual bool is_capturing(Queue /*queue*/) { return false; }

  /// Keeps `object` alive as long as the graph that is being recorded.
  virtual void keep_with_capture(const std::shared_ptr<void>& /*object*/, Queue /*queue*/) {}
};

}  // namespace engram
