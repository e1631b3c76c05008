#include "layer/pending.hpp"

#include "base/error.hpp"

namespace engram {

Pending::Pending(std::shared_ptr<Layer> layer, const BatchArgs& args, std::shared_ptr<State> state,
                 engram_stream stream) {
  Call& call = call_.emplace(std::move(layer), args, std::move(state), true, stream);
  if (call.is_empty()) return;
  if (State* slots = call.state()) state_clock_ = slots->log().start_clock(slots->view().slots);
  call.start();
  stamp_ = stamp();
}

uint64_t Pending::stamp() const {
  const Batch& batch = call_->batch();
  if (!batch.state || !call_->layer().context().place().is_host()) return 0;
  const HashParams hash = call_->layer().hasher()->constants().params();
  uint64_t stamp = 0;
  for (int64_t b = 0; b < batch.sequences; ++b) {
    const Sequence s = sequence_at(batch, b);
    if (!s.reads_slot) continue;
    stamp =
        stamp * 0x9E3779B97F4A7C15 + slot_stamp(batch, hash, batch.state.slot(s.slot), s.header);
  }
  return stamp;
}

void Pending::expect_slots_unwritten() const {
  for (const SlotWrite& write : call_->written()) {
    const bool is_snapshot = write.index >= call_->batch().sequences;
    if (!is_snapshot && call_->state()->log().written_since(write.slot, state_clock_)) {
      throw_if({FaultKind::kStaleSlot, write.index, write.slot});
    }
  }
  if (stamp() != stamp_) {
    bad_value("pending: one of its slots was written in the state's buffer after the prefetch");
  }
}

void Pending::apply(const Layer& layer, const ActivationArgs& args, engram_stream stream) {
  if (!call_) bad_value("pending: it was applied already, and a prefetch serves one call");
  if (&layer != &call_->layer()) bad_value("pending: it was prefetched by another layer");
  // For a step that cannot be taken twice.
  const auto or_end = [&](const auto& step) {
    try {
      step();
    } catch (...) {
      call_.reset();
      throw;
    }
  };
  const Queue queue = layer.context().queue(stream);
  call_->lease().expect_joinable(queue);
  if (!call_->is_empty()) {
    expect_slots_unwritten();
    or_end([&] { call_->join(queue); });
  }
  const Activations activations = call_->stage(args);
  if (!call_->is_empty()) or_end([&] { call_->finish(activations); });
  call_.reset();
}

}  // namespace engram
