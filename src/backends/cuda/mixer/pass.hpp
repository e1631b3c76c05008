#pragma once

#include "backends/cuda/gemm/projection.hpp"
#include "backends/cuda/mixer/kernels.hpp"

namespace engram::cuda {

/// A layer's constants on a device.
struct Weights {
  Weights(Device& on, const MixerSetup& setup);

  Device& device;
  const LayerConstants& layer;
  Buffer multipliers;
  Buffer heads;
  Buffer token_map;
  Buffer gate_weight;
  Buffer taps;
  Buffer fault;
  HashParams hash;  // points into the buffers
  Projection projection;
};

class CudaPass final : public Pass {
 public:
  explicit CudaPass(const Weights& weights);

  void reserve(int64_t tokens, int64_t sequences, Queue queue) override;
  void hash(const Batch& batch, Address row_ids, Queue queue) override;
  void lookup(const RowRequest& request, int64_t count, Address out, Queue queue) override;
  void note_slots(const Batch& batch, Queue queue) override;
  void project(const Batch& batch, const RowSource& source, Queue queue) override;
  void finish(const Batch& batch, const Activations& activations, Queue queue) override;
  void forward(const Batch& batch, const RowSource& source, const Activations& activations,
               Queue queue) override;
  void reset(const SlotEdit& edit, Queue queue) override;
  void fork(const SlotEdit& edit, Queue queue) override;
  void rollback(const SlotEdit& edit, Queue queue) override;

 private:
  /// The scratch of the largest call so far. See TailArgs for the meanings.
  struct Arrays {
    SequencePlan* sequences;
    int32_t* runs;
    TokenPlan* tokens;
    Mark* marks;
    Gate* gates;
    float* saved_scales;
    int32_t* left_count;
    TokenPlan* left;
    uint8_t* rows;  // [tokens, embed_width], and after the projection the saved values
    uint8_t* projected;
    uint8_t* projection_scratch;
  };

  /// Returns the bytes that the arrays take from `base`.
  int64_t lay_out(uintptr_t base, int64_t tokens, int64_t sequences, Arrays& arrays) const;
  /// Returns what Projection::run() does.
  bool fetch_and_project(const Batch& batch, const RowSource& source, Queue queue);
  void run_tail(const Batch& batch, const Activations& activations, bool early, Queue queue);
  FetchArgs fetch_args(const Batch& batch, const RowRequest& request) const;
  EditArgs edit_args(const SlotEdit& edit) const;

  const Weights& weights_;
  Device& device_;
  const LayerShape& shape_;
  DType dtype_;
  Scratch scratch_;
  int64_t tokens_ = 0;
  int64_t sequences_ = 0;
  Arrays arrays_{};
  bool stamped_ = false;  // the call in flight is a prefetch
  Scratch fork_scratch_;
  MatmulPlans plans_;
};

}  // namespace engram::cuda
