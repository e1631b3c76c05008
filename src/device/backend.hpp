// What a device provides: its memory, its streams, and the kernels of each component.
#pragma once

#include <memory>
#include <string>

#include "device/fault.hpp"
#include "device/memory.hpp"

namespace engram {

// Each component declares its own, in its kernels.hpp. What reaches a kernel has been checked for
// shapes and types, is contiguous and aligned for its element type, is not empty, and lies in the
// device's memory. The contents of host arrays have been checked too; a GPU checks the others.
class HashConstants;
class HashKernels;
class TableKernels;
struct MixerSetup;
class MixerKernels;
class OperatorKernels;

/// The end of the work that has used some memory so far: a CUDA event.
class Fence {
 public:
  virtual ~Fence() = default;

  /// What the queue gets from now on runs after the fence.
  virtual void order(Queue queue) = 0;

  /// Moves the fence behind all that the queue holds.
  virtual void record(Queue queue) noexcept = 0;

  /// Any thread may call it, also during a capture.
  virtual void wait() const noexcept = 0;
};

/// Runs a prefetch beside the caller's work. This plain one runs it at once.
class SideStream {
 public:
  struct Work {
    void (*run)(void* context, Queue queue);
    void* context;  // alive until join() or drop() returns
  };

  virtual ~SideStream() = default;

  /// Runs work after what the queue holds so far, and beside what it gets next.
  virtual void start(Work work, Queue queue) { work.run(work.context, queue); }

  /// The queue's later work waits for the started work. Throws what that threw.
  virtual void join(Queue /*queue*/) {}

  /// In place of join(), for a result that nobody wants. Afterwards the work uses no memory.
  virtual void drop() noexcept {}
};

/// Where a GPU's kernels record the first bad value that they meet. Any thread may use it.
class FaultFlag {
 public:
  virtual ~FaultFlag() = default;

  /// What kernels are given.
  virtual Address address() const = 0;

  /// Gives and forgets the fault, if it has reached the host. It never waits.
  virtual Fault poll() = 0;

  /// Likewise, after waiting for the queue.
  virtual Fault wait(Queue queue) = 0;

  /// Follows each call's kernels, on a device whose faults do not reach the host by themselves.
  virtual void note_call() {}
};

class Backend : public Memory {
 public:
  /// As the `device` argument spells it.
  virtual std::string name() const = 0;

  /// `hash` outlives the result.
  virtual std::unique_ptr<HashKernels> new_hash_kernels(const HashConstants& hash) = 0;
  virtual std::unique_ptr<MixerKernels> new_mixer_kernels(const MixerSetup& setup) = 0;
  virtual const TableKernels& table_kernels() = 0;
  virtual const OperatorKernels& operator_kernels() = 0;

  virtual std::unique_ptr<SideStream> new_side_stream() = 0;

  /// Null where work ends with its call, or where the driver orders it and keeps its memory.
  virtual std::shared_ptr<Fence> new_fence() { return nullptr; }

  /// Null where every value is checked before a kernel runs.
  virtual std::unique_ptr<FaultFlag> new_fault_flag() { return nullptr; }

  /// Whether the queue's work is being recorded into a graph.
  virtual bool is_capturing(Queue /*queue*/) { return false; }

  /// Keeps `object` alive as long as the graph that is being recorded.
  virtual void keep_with_capture(const std::shared_ptr<const void>& /*object*/, Queue /*queue*/) {}
};

}  // namespace engram
