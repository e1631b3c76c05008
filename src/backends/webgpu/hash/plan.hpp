// The host's side of shaders/hash/plan.wgsl: the checked form of a batch or an edit of slots.
#pragma once

#include "backends/interface/backend.hpp"
#include "backends/webgpu/commands.hpp"

namespace engram::webgpu {

/// As lib/faults.wgsl writes it.
struct FaultWords {
  uint32_t is_set;
  FaultKind kind;
  uint32_t index;
  std::array<uint32_t, 2> value;
  std::array<uint32_t, 2> limit;
};
static_assert(static_cast<int>(FaultKind::kStaleSlot) == 16, "lib/faults.wgsl has the numbers");

class Plan {
 public:
  Plan(Memory& memory, const LayerConstants& layer, Address faults)
      : memory_(memory), layer_(layer), faults_(faults) {}

  void reserve(int64_t tokens, int64_t sequences);

  /// `failed` is as in RowRequest.
  void check_batch(Commands& commands, const Batch& batch, Address failed);

  /// Drops the sequences of the last batch whose slots have changed since.
  void check_unchanged(Commands& commands, const Batch& batch) const {
    read_history(commands, batch, true);
  }

  /// `sources` are a fork's. `repeat_fault` is kNone where a slot may be named twice.
  void check_edit(Commands& commands, const SlotEdit& edit, IntArray sources,
                  FaultKind repeat_fault);

  /// A kernel that includes hash/plan, with that part of its arguments.
  Dispatch kernel(Commands& commands, std::string_view name,
                  std::initializer_list<Choice> choices = {}) const;

  /// Likewise for one that includes lib/faults too.
  Dispatch checking_kernel(Commands& commands, std::string_view name) const;

 private:
  void start(Commands& commands, int64_t tokens, int64_t sequences);
  Dispatch claiming_kernel(Commands& commands, std::string_view name, const StateView& state) const;
  void find_repeats(Commands& commands, FaultKind copy_fault) const;
  void read_history(Commands& commands, const Batch& batch, bool verify) const;

  int64_t record_words() const { return 10 + layer_.shape.order; }
  int64_t records_at(int64_t sequences) const { return 1 + 2 * sequences; }
  int64_t tokens_at(int64_t sequences) const {
    return records_at(sequences) + sequences * record_words();
  }
  int64_t bytes(int64_t tokens, int64_t sequences) const {
    return 4 * (tokens_at(sequences) + 2 * tokens);
  }

  Memory& memory_;
  const LayerConstants& layer_;
  Address faults_;
  Scratch words_;
  int64_t tokens_ = 0;
  int64_t sequences_ = 0;
};

}  // namespace engram::webgpu
