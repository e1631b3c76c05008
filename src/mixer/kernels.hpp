// What a backend provides for the mixer: the projection, the gate, the convolution and the slots.
#pragma once

#include "description/mixer.hpp"
#include "device/backend.hpp"
#include "hash/kernels.hpp"
#include "table/kernels.hpp"

namespace engram {

/// What kernels need of a mixer beside its projection, folded once on the host.
struct MixerConstants {
  MixerConstants(const MixerDescription& description, DType activations);

  /// Without its tag.
  SlotLayout slot_layout(int32_t max_rollback) const;

  /// For the host: the scalar of the value's norm, or else that of the convolution's.
  float value_scale(float gate, float value_squares) const;

  /// Whether the memory term has a factor for each element, and not only the gate.
  bool weighs_value() const { return !value_norm.empty() || !stream_offsets.empty(); }

  LayerShape shape;
  DType dtype;
  float epsilon;
  float conv_epsilon;
  std::vector<float> gate_weight;  // [channels]: the key's norm weight times the query's
  std::vector<float> taps;         // [conv_kernel, channels], oldest first, times the norm weight

  // As in MixerDescription: each may be empty.
  std::vector<float> row_norm;        // [embed_width]
  std::vector<float> value_norm;      // [width]
  std::vector<float> stream_offsets;  // [channels]
};

struct MixerSetup {
  const MixerDescription& description;  // alive only while the kernels are made
  const MixerConstants& constants;      // outlives the kernels
  bool fp8_projection;                  // the caller chose speed over the accuracy bounds
  int threads;
  const HashKernels* hash = nullptr;  // of the same backend; outlives the kernels too
};

/// The hidden state of one call, in the layer's dtype.
struct Activations {
  Address hidden;  // [tokens, streams, width]
  Address out;     // like hidden, and may be hidden
  Address gates;   // [tokens, streams] float32, optional; zero where masked or passed through
};

struct MixerCall : BatchCall {
  bool prefetched = false;  // it comes as project() and finish(), and else as forward()
  int threads = 1;          // that the scratch was planned for; no queue has more
};

/// The slots that a reset, fork or rollback writes.
struct SlotEdit {
  enum class Kind : uint8_t { kReset, kFork, kRollback };

  Kind kind = Kind::kReset;
  StateView state;
  int64_t count = 0;
  IntArray slots;  // [count]; an entry is skipped if the state skips it, or its fork source
  IntArray with;   // [count]: a fork's sources, or a rollback's counts
  Address faults;
};

/// A mixer's weights on a device. Any thread may use it.
///
/// It takes its rows in any form, and not from a Hasher's and a Table's calls, so that a GPU can
/// check, hash and fetch in one launch.
class MixerKernels {
 public:
  virtual ~MixerKernels() = default;

  /// Takes the arrays of a call, of whose batch only the sizes and the state count. What suffices
  /// for a prefetched call does for any smaller one.
  virtual void plan(const MixerCall& call, Scratch& scratch) const = 0;

  /// Whether such a call, if its rows have no overlay, multiplies their codes as they are stored.
  virtual bool takes_codes(const RowFormat& /*format*/, int64_t /*tokens*/) const { return false; }

  /// Makes now whatever else calls of up to this many tokens would allocate, if their rows are not
  /// taken as codes.
  virtual void reserve(int64_t /*tokens*/) const {}

  virtual void forward(const MixerCall& call, const RowSource& source,
                       const Activations& activations, Queue queue) const = 0;

  /// The start of a prefetch, on the caller's queue, where no later write can overtake it. It makes
  /// the copies, after which the caller may change its arrays, and notes what the slots hold.
  virtual void begin_prefetch(const MixerCall& given, const ArrayCopies& copies,
                              Queue queue) const = 0;

  /// Fetches and projects into the scratch. Leaves the state alone. Unless the rows are kHashed it
  /// does not read the state either, but on a GPU.
  virtual void project(const MixerCall& call, const RowSource& source, Queue queue) const = 0;

  /// The gate and the convolution after project(), and the update of the state. Keys and sums may
  /// be wider than the layer's dtype, but the value is rounded to it, as a slot holds it. On a GPU
  /// a sequence fails, as kStaleSlot, if its slot has changed since begin_prefetch().
  virtual void finish(const MixerCall& call, const Activations& activations, Queue queue) const = 0;

  /// Takes its arrays from `scratch`.
  virtual void edit(const SlotEdit& edit, Scratch& scratch, Queue queue) const = 0;
};

}  // namespace engram
