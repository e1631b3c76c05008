#pragma once

#include <optional>
#include <span>

#include "mixer/mixer.hpp"
#include "mixer/saved_state.hpp"
#include "mixer/write_log.hpp"

namespace engram {

struct StateOptions {
  int64_t slots = 0;
  int32_t max_rollback = 0;
  Tensor buffer;
  Buffer owner;  // keeps the buffer alive, if the caller gave one
  std::optional<int64_t> null_slot;
};

/// The slots of running sequences. It lives in a shared_ptr, and one thread uses it at a time.
class State : public std::enable_shared_from_this<State> {
 public:
  State(std::shared_ptr<Mixer> mixer, const StateOptions& options);
  ~State();
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  const Mixer& mixer() const { return *mixer_; }
  const StateView& view() const { return view_; }
  SlotKind slot_kind() const { return {mixer_->constants(), mixer_->fingerprints(), view_.layout}; }

  /// The slots' bytes if they are the caller's, and else absent.
  const Tensor& buffer() const { return buffer_; }

  /// Throws if an array of a call lies in the slots.
  void expect_outside(std::string_view name, const Tensor& tensor) const;

  void reset(const Tensor& slots, engram_stream stream);
  void fork(const Tensor& sources, const Tensor& targets, engram_stream stream);
  void rollback(const Tensor& slots, const Tensor& counts, engram_stream stream);

  std::vector<uint8_t> save(int64_t slot, engram_stream stream);
  void restore(int64_t slot, std::span<const uint8_t> data, engram_stream stream);

  WriteLog& log() { return log_; }

  /// Logs what a call has written.
  void note_written(const ContentCheck& check, const Lease& lease);

 private:
  struct List {
    const char* name;
    const Tensor& tensor;
  };

  void adopt(const Tensor& buffer);
  void edit(SlotEdit::Kind kind, const List& slots, const List& with, engram_stream stream);
  void expect_allowance(const SlotWrite& rollback, Queue queue) const;
  Address address_of_slot(int64_t slot) const;

  std::shared_ptr<Mixer> mixer_;
  Buffer memory_;  // null if the caller keeps it alive
  Tensor buffer_;
  StateView view_;
  WriteLog log_;
};

}  // namespace engram
