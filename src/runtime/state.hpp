#pragma once

#include <optional>
#include <span>

#include "runtime/layer.hpp"
#include "runtime/saved_state.hpp"
#include "runtime/write_log.hpp"

namespace engram {

struct StateOptions {
  int64_t slots = 0;
  int32_t max_rollback = 0;
  Tensor buffer;
  std::optional<int64_t> null_slot;
};

/// The slots of running sequences. One thread uses a state at a time.
class State {
 public:
  State(std::shared_ptr<Layer> layer, const StateOptions& options);

  const Layer& layer() const { return *layer_; }
  const StateView& view() const { return view_; }
  SlotKind slot_kind() const {
    return {layer_->constants(), layer_->facts().fingerprint, view_.layout};
  }

  void reset(const Tensor& slots, engram_stream stream);
  void fork(const Tensor& sources, const Tensor& targets, engram_stream stream);
  void rollback(const Tensor& slots, const Tensor& counts, engram_stream stream);

  std::vector<uint8_t> save(int64_t slot, engram_stream stream);
  void restore(int64_t slot, std::span<const uint8_t> data, engram_stream stream);

  const WriteLog& log() const { return log_; }

  /// Logs what the call that holds `work` has written.
  void note_written(const Layer::Lease& work);

 private:
  using EditKernel = void (Pass::*)(const SlotEdit&, Queue);

  void adopt(const Tensor& buffer);
  void run(const Layer::Lease& work, EditKernel kernel, const Tensor& slots, const Tensor& with);
  void expect_allowance(const SlotWrite& rollback, Queue queue) const;
  Address address_of_slot(int64_t slot) const;

  std::shared_ptr<Layer> layer_;
  Buffer memory_;  // null if the caller owns it
  StateView view_;
  WriteLog log_;
};

}  // namespace engram
