#include "runtime/pending.hpp"

#include "base/error.hpp"
#include "runtime/state.hpp"

namespace engram {

Pending::Pending(std::shared_ptr<Layer> layer, const BatchArgs& args, std::shared_ptr<State> state,
                 engram_stream stream)
    : layer_(std::move(layer)), state_(std::move(state)) {
  layer_->expect_all_rows(args);
  Call& call = call_.emplace(*layer_, args, state_.get(), stream);
  if (call.is_empty()) return;
  if (state_) state_clock_ = state_->log().clock();
  stamp_ = stamp();
  call.read_state();
  const auto project = [](void* context, Queue queue) {
    static_cast<Call*>(context)->project(queue);
  };
  call.work()->lane->start({project, &call}, call.work().queue());
}

Pending::~Pending() {
  // A captured prefetch stays unjoined, which makes the end of its capture an error.
  if (!call_ || call_->is_empty() || call_->work().is_captured()) return;
  try {
    call_->work()->lane->join(call_->work().queue());
  } catch (const std::exception&) {
    // Nobody wants the result, so its failure is no loss.
  }
}

uint64_t Pending::stamp() const {
  if (!state_ || !layer_->backend().place().is_host()) return 0;
  const Batch& batch = call_->batch();
  const HashParams hash = layer_->constants().hash_params();
  uint64_t stamp = 0;
  for (int64_t b = 0; b < batch.sequences; ++b) {
    stamp = stamp * 0x9E3779B97F4A7C15 + slot_stamp(batch, hash, sequence_at(batch, b));
  }
  return stamp;
}

void Pending::expect_slots_unwritten() {
  for (const SlotWrite& write : call_->work()->check.written()) {
    const bool is_snapshot = write.index >= call_->batch().sequences;
    if (!is_snapshot && state_->log().written_since(write.slot, state_clock_)) {
      throw_if({FaultKind::kStaleSlot, write.index, write.slot});
    }
  }
  if (stamp() != stamp_) {
    bad_value("pending: one of its slots was written in the state's buffer after the prefetch");
  }
}

void Pending::apply(const Layer& layer, const ActivationArgs& args, engram_stream stream) {
  if (&layer != layer_.get()) bad_value("pending: it was prefetched by another layer");
  if (!call_) bad_value("pending: it was applied already, and a prefetch serves one call");
  Layer::Lease& work = call_->work();
  const Queue queue = layer_->queue(stream);
  if (layer_->backend().is_capturing(queue) != work.is_captured()) {
    bad_value("pending: a graph must capture a prefetch and its apply together");
  }
  if (!call_->is_empty()) {
    expect_slots_unwritten();
    work.move_to(queue);
    try {
      work->lane->join(queue);
    } catch (const std::exception&) {
      call_.reset();  // there is no projection to finish
      throw;
    }
  }
  work->staging.forget_outputs();
  const Activations activations = call_->stage(args);
  if (!call_->is_empty()) call_->finish(activations);
  call_.reset();
}

}  // namespace engram
