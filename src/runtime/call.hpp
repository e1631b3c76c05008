#pragma once

#include "runtime/layer.hpp"

namespace engram {

/// One batch on its way through a layer. Making it checks and stages the batch; no method changes
/// the state before the last thing that can be refused has been checked.
class Call {
 public:
  Call(Layer& layer, const BatchArgs& args, State* state, engram_stream stream);

  void row_ids(const Tensor& out);
  void forward(const ActivationArgs& args);

  // A prefetch takes these four steps. Only project() may run on another thread.

  /// Takes what project() needs from the state, if the host can read that at once.
  void read_state();
  void project(Queue queue);
  Activations stage(const ActivationArgs& args);
  void finish(const Activations& activations);

  bool is_empty() const { return batch_.tokens == 0; }
  const Batch& batch() const { return batch_; }
  Layer::Lease& work() { return work_; }

 private:
  void hash(Queue queue);
  RowSource find_rows(Queue queue);
  void deliver();

  Layer& layer_;
  State* state_;
  Batch batch_;
  Shape ids_shape_;
  Layer::Lease work_;
  Address rows_;      // the caller's
  IntArray row_ids_;  // once hashed
  Address failed_;    // of the gather
};

}  // namespace engram
