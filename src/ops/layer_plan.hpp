// The fused layer's arguments, and their checks. No backend checks a shape or a type again.
#pragma once

#include <vector>

#include "batch/fault.hpp"
#include "description/layer.hpp"

namespace engram {

constexpr int64_t kMaxTokens = int64_t{1} << 28;  // and sequences, in one call
constexpr int32_t kMaxRollback = 4096;

/// What a backend needs of a layer beside its table and projection, folded once on the host.
struct LayerConstants {
  LayerConstants(const LayerDescription& description, DType activations);

  /// Points into this object.
  HashParams hash_params() const;
  SlotLayout slot_layout(int32_t max_rollback) const;

  LayerShape shape;
  DType dtype;
  float epsilon;
  float conv_epsilon;
  int64_t table_rows;
  HashDescription hash;
  std::vector<HeadRange> heads;
  std::vector<float> gate_weight;  // [channels]: the key's norm weight times the query's
  std::vector<float> taps;         // [conv_kernel, channels], oldest first, times the norm weight
};

/// The arrays of engram_batch.
struct BatchArgs {
  Tensor input_ids;
  Tensor cu_seqlens;
  Tensor slots;
  Tensor mask;
  Tensor has_state;
  Tensor past_ids;
  Tensor snapshot_targets;
  Tensor snapshot_offsets;
  Tensor rows;
};

/// The arrays of engram_activations.
struct ActivationArgs {
  Tensor hidden;
  Tensor out;
  Tensor gates;
};

/// Checks shapes and types, and gives a batch with its sizes and state but no arrays yet.
Batch plan_batch(const LayerConstants& layer, const BatchArgs& args, const StateView& state);

void plan_activations(const LayerConstants& layer, const Shape& ids, const ActivationArgs& args);

}  // namespace engram
