// The host's side of shaders/hash/plan.wgsl: the checked form of a batch or an edit of slots.
#pragma once

#include "backends/webgpu/commands.hpp"
#include "mixer/kernels.hpp"

namespace engram::webgpu {

class Plan {
 public:
  /// Takes the plan's words. An edit of slots has no tokens, and a record for each entry.
  Plan(const HashDescription& hash, int64_t tokens, int64_t sequences, Address faults,
       Scratch& scratch)
      : hash_(hash),
        faults_(faults),
        tokens_(tokens),
        sequences_(sequences),
        words_(scratch.device(bytes())) {}

  void check_batch(Commands& commands, const Batch& batch) const;

  /// Fails the sequences of the checked batch whose slots have changed since.
  void check_unchanged(Commands& commands, const Batch& batch) const {
    read_history(commands, batch, true);
  }

  /// `sources` are a fork's. `repeat_fault` is kNone where a slot may be named twice.
  void check_edit(Commands& commands, const SlotEdit& edit, IntArray sources,
                  FaultKind repeat_fault) const;

  /// A kernel that includes hash/plan, with that part of its arguments.
  Dispatch kernel(Commands& commands, std::string_view name,
                  std::initializer_list<Choice> choices = {}) const;

  /// Likewise for one that includes lib/faults too.
  Dispatch checking_kernel(Commands& commands, std::string_view name) const;

 private:
  void start(Commands& commands) const;
  Dispatch claiming_kernel(Commands& commands, std::string_view name, const StateView& state) const;
  void find_repeats(Commands& commands, FaultKind copy_fault) const;
  void read_history(Commands& commands, const Batch& batch, bool verify) const;

  int64_t record_words() const { return 15 + hash_.order(); }
  int64_t records_at() const { return 1 + 2 * sequences_; }
  int64_t tokens_at() const { return records_at() + sequences_ * record_words(); }
  int64_t bytes() const { return 4 * (tokens_at() + 2 * tokens_); }

  const HashDescription& hash_;
  Address faults_;
  int64_t tokens_;
  int64_t sequences_;
  Address words_;
};

}  // namespace engram::webgpu
