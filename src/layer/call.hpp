#pragma once

#include <optional>

#include "layer/layer.hpp"
#include "table/gather.hpp"

namespace engram {

/// All that one call of a layer takes from its workspace, but for copies of the caller's arrays.
struct CallScratch {
  /// `mixer` has the call's sizes.
  void carve(const Layer& layer, bool has_dense_rows, Scratch& scratch);

  /// Takes as much as any call of up to these sizes does.
  static void plan_largest(const Layer& layer, const Batch& sizes, Scratch& scratch);

  MixerCall mixer;
  ContentCheck check;
  Batch room;  // for a prefetch's copy of the batch
  Scratch hash{};
  Address row_ids;  // if they are hashed ahead of the mixer
  std::optional<Gather> gather;
};

/// One batch on its way through a layer. Making it checks and stages the batch; no method changes
/// the state before the last thing that can be refused has been checked.
class Call {
 public:
  Call(std::shared_ptr<Layer> layer, const BatchArgs& args, std::shared_ptr<State> state,
       bool prefetched, engram_stream stream);

  /// With the arguments that the call was made from.
  void forward(const BatchArgs& args, const ActivationArgs& activations);

  // A prefetched call takes these four steps.

  /// Starts the hash, the fetch and the projection beside the caller's work.
  void start();
  void join(Queue queue);
  Activations stage(const ActivationArgs& args);
  void finish(const Activations& activations);

  bool is_empty() const { return batch().tokens == 0; }
  const Batch& batch() const { return scratch_.mixer.batch; }
  const Layer& layer() const { return *layer_; }
  State* state() const { return state_.get(); }
  const Lease& lease() const { return lease_; }
  std::span<const SlotWrite> written() const { return scratch_.check.written(); }

 private:
  void keep_with_graph() const;
  void hash(Queue queue);
  RowSource find_rows(Queue queue);
  void deliver();

  std::shared_ptr<Layer> layer_;
  std::shared_ptr<State> state_;
  Shape ids_shape_;
  CallScratch scratch_;
  Address dense_rows_;  // the caller's
  OverlaySlot::Use overlay_;
  bool hashed_ = false;
  Lease lease_;  // last: a dropped prefetch uses the above until this ends
};

}  // namespace engram
