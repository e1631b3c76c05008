// The keys and the value of a call's tokens, handed over a block at a time while they are in cache.
#pragma once

#include <optional>

#include "backends/cpu/gemm/weights.hpp"
#include "backends/cpu/table/decode.hpp"
#include "backends/cpu/worker_scratch.hpp"
#include "base/function_ref.hpp"

namespace engram::cpu {

/// Up to kBlock outputs of some tokens.
struct ProjectedBlock {
  int32_t part;   // the stream of a key, or `streams` for the value
  int64_t first;  // within the part
  int64_t count;
  int64_t first_token;
  int64_t tokens;
  const float* sums;  // [tokens, kSumsStride]
};

/// What a layer keeps of its projection.
struct Projection {
  Projection(Isa isa, const MixerSetup& setup);

  /// For a run of that many tokens. Both give the same bits.
  const PackedWeights& weights_for(int64_t tokens) const;

  ProductKernel kernel;
  PackedWeights weights;
  // No instruction set here multiplies FP8, and widening it pays only while reading the weights is
  // the limit. So a caller who asked for FP8, to gain speed, gets the same values in bfloat16 too.
  std::optional<PackedWeights> widened;
  std::vector<float> bias;  // [projected_width], or empty

 private:
  Projection(Isa isa, const MixerSetup& setup, const ProjectionWeights& values,
             WeightChoice choice);
};

/// Runs a projection, with the scratch of one call.
class Projector {
 public:
  /// For up to `tokens` at a time.
  Projector(Isa isa, const MixerConstants& layer, const Projection& projection, int64_t tokens,
            int threads, Scratch& scratch);

  /// Of the keys and the value of one token.
  int64_t blocks() const {
    return (layer_.shape.streams + 1) * ceil_div(layer_.shape.width, kBlock);
  }

  /// rows: [count, embed_width] in the layer's dtype. Different tokens may be set at once.
  void set_inputs(int64_t first_token, int64_t count, const void* rows);

  /// For the first `tokens` inputs. `take` gets every block once, on any thread.
  void run(int64_t tokens, int threads, FunctionRef<void(const ProjectedBlock&)> take);

 private:
  uint8_t* input_at(int64_t token, int64_t step) const;
  void claim_inputs(int64_t first_token, int64_t count) const;
  void clear_last_group(int64_t tokens);
  void multiply(const ProjectedBlock& block, int64_t first_panel, int64_t panels, int worker) const;
  bool add_panel(const ProjectedBlock& block, int shared, int64_t panel, int worker);

  const MixerConstants& layer_;
  const Projection& projection_;
  const ProductKernel& kernel_;
  Convert to_input_;
  int64_t sums_size_;
  uint8_t* inputs_;
  WorkerScratch<float> sums_;
  WorkerScratch<uint8_t> buffers_;
  WorkerScratch<float> shared_sums_;  // for each block that threads share
  int* panels_done_;                  // likewise
};

}  // namespace engram::cpu
