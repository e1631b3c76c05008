#include "layer/layer.hpp"

#include "base/error.hpp"
#include "layer/call.hpp"

namespace engram {
namespace {

Batch largest_batch(int64_t tokens, int64_t sequences) {
  if (std::min(tokens, sequences) < 0 || std::max(tokens, sequences) > kMaxTokens) {
    bad_value("reserve: {} tokens in {} sequences; each must be from 0 to {}", tokens, sequences,
              kMaxTokens);
  }
  return {.tokens = tokens, .sequences = sequences};
}

}  // namespace

Layer::Layer(const LayerDescription& description, const LayerOptions& options)
    : family_(description.family), number_(description.layer) {
  MixerOptions how = options.mixer;
  how.dtype = checked_activation(how.dtype == DType::kNone ? description.dtype : how.dtype);
  const auto context = std::make_shared<Context>(options.backend, options.threads);
  if (options.given_table)
    table_ = std::make_shared<Table>(context, *options.given_table, how.dtype);
  hasher_ = std::make_shared<Hasher>(context, description.hash);
  mixer_ = std::make_shared<Mixer>(hasher_, description.mixer, how);
  if (table_) return;
  // The dense weights came first, so that the table's placement sees the memory that is left.
  table_ = std::make_shared<Table>(context, table_of(description), how.dtype, options.table,
                                   options.overlays, options.table_owner);
}

StateView Layer::view_of(const State* state) const {
  if (state == nullptr) return {};
  if (&state->mixer() != mixer_.get()) {
    bad_value("state: it was made by another layer, on {}; save and restore move a sequence over",
              state->mixer().context().device_name());
  }
  return state->view();
}

int64_t Layer::workspace_bytes(int64_t tokens, int64_t sequences) const {
  const Batch sizes = largest_batch(tokens, sequences);
  return Reservation::bytes_for(
      context(), [&](Scratch& scratch) { CallScratch::plan_largest(*this, sizes, scratch); });
}

void Layer::reserve(int64_t tokens, int64_t sequences, const Tensor& buffer, Buffer owner) {
  const Batch sizes = largest_batch(tokens, sequences);
  table_->expect_outside("buffer", buffer);
  const MixerKernels& kernels = mixer_->kernels();
  if (table_->overlay().is_set() || !kernels.takes_codes(table_->format(), tokens)) {
    kernels.reserve(tokens);
  }
  reservation_.reserve(
      context(), [&](Scratch& scratch) { CallScratch::plan_largest(*this, sizes, scratch); },
      buffer, std::move(owner));
}

void Layer::forward(const BatchArgs& batch, std::shared_ptr<State> state,
                    const ActivationArgs& activations, engram_stream stream) {
  Call(shared_from_this(), batch, std::move(state), false, stream).forward(batch, activations);
}

void Layer::row_ids(const BatchArgs& batch, const std::shared_ptr<State>& state, const Tensor& out,
                    engram_stream stream) {
  const StateView view = view_of(state.get());
  if (state) state->expect_outside("out", out);
  table_->expect_outside("out", out);
  hasher_->run(batch, {view, state}, out, stream);
}

}  // namespace engram
