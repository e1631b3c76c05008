// The six operators in C++, with ONNX's defaults. engram/ops.h gives every shape.
#pragma once

#include "engram/ops.h"
#include "engram/tensor.hpp"

namespace engram {
inline namespace api {
namespace ops {

struct HashArgs {
  Tensor input_ids = {};
  Tensor multipliers = {};
  Tensor vocab_sizes = {};
  Tensor cumulative_sequence_length = {};
  Tensor past_ids = {};
  Tensor head_offsets = {};
  Tensor eos_token_id = {};
  Tensor segment_ids = {};
  Tensor past_segment_ids = {};
  Tensor capture_count = {};
  int64_t max_ngram_size = 0;
  int64_t n_head_per_ngram = 0;
  int64_t pad_id = 0;
  bool reset_on_eos = false;
  int64_t state_update_capacity = 0;
  bool vocab_sizes_checked = false;

  engram_hash_args get() const {
    return {sizeof(engram_hash_args),
            input_ids.get(),
            multipliers.get(),
            vocab_sizes.get(),
            cumulative_sequence_length.get(),
            past_ids.get(),
            head_offsets.get(),
            eos_token_id.get(),
            segment_ids.get(),
            past_segment_ids.get(),
            capture_count.get(),
            max_ngram_size,
            n_head_per_ngram,
            pad_id,
            reset_on_eos ? 1 : 0,
            state_update_capacity,
            vocab_sizes_checked ? 1 : 0};
  }
};

struct GateArgs {
  Tensor key = {};
  Tensor query = {};
  Tensor value = {};
  Tensor key_norm_scale = {};
  Tensor query_norm_scale = {};
  Tensor conv_norm_scale = {};
  float epsilon = 1e-5F;

  engram_gate_args get() const {
    return {sizeof(engram_gate_args),
            key.get(),
            query.get(),
            value.get(),
            key_norm_scale.get(),
            query_norm_scale.get(),
            conv_norm_scale.get(),
            epsilon};
  }
};

struct GatherArgs {
  Tensor data = {};
  Tensor indices = {};
  Tensor scales = {};
  Tensor zero_points = {};
  int64_t gather_axis = 0;
  int64_t quantize_axis = 1;
  int64_t block_size = 128;
  int64_t bits = 4;
  const char* out_of_range = "zero";

  engram_gather_args get() const {
    return {sizeof(engram_gather_args),
            data.get(),
            indices.get(),
            scales.get(),
            zero_points.get(),
            gather_axis,
            quantize_axis,
            block_size,
            bits,
            out_of_range};
  }
};

struct ConvArgs {
  Tensor input = {};
  Tensor weight = {};
  Tensor cumulative_sequence_length = {};
  Tensor bias = {};
  Tensor past_state = {};  // the packed form's initial_state
  Tensor capture_count = {};
  const char* activation = "none";
  int64_t dilation = 1;
  bool channels_last = false;
  int64_t state_update_capacity = 0;
  int64_t state_window = 0;
  int64_t state_channels_last = -1;
  int64_t state_length = 0;
  int64_t input_channels = 0;
  int64_t input_channel_offset = 0;

  engram_conv_args get() const {
    return {sizeof(engram_conv_args),
            input.get(),
            weight.get(),
            cumulative_sequence_length.get(),
            bias.get(),
            past_state.get(),
            capture_count.get(),
            activation,
            dilation,
            channels_last ? 1 : 0,
            state_update_capacity,
            state_window,
            &state_channels_last,
            state_length,
            input_channels,
            input_channel_offset};
  }
};

/// In ONNX's order. Any but the first may be absent.
using Outputs = std::array<Tensor, ENGRAM_OP_MAX_OUTPUTS>;

struct Options {
  const char* device = nullptr;  // by default, where the arrays are
  int32_t threads = 0;
  engram_stream stream = nullptr;
};

/// One operator: call it to run it.
template <class Args, auto kRun, auto kPlan>
struct Operator {
  void operator()(const Args& args, const Outputs& outputs, const Options& options = {}) const {
    const auto given = args.get();
    engram_op_call call{sizeof call, {}, options.device, options.threads};
    std::ranges::transform(outputs, call.outputs, &Tensor::get);
    check(kRun(&given, &call, options.stream));
  }

  /// The outputs' types and shapes.
  engram_op_plan plan(const Args& args) const {
    const auto given = args.get();
    engram_op_plan result{sizeof result, {}};
    check(kPlan(&given, &result));
    return result;
  }
};

inline constexpr Operator<HashArgs, engram_ops_ngram_hash_mapping,
                          engram_ops_ngram_hash_mapping_plan>
    ngram_hash_mapping;
inline constexpr Operator<HashArgs, engram_ops_varlen_ngram_hash_mapping,
                          engram_ops_varlen_ngram_hash_mapping_plan>
    varlen_ngram_hash_mapping;
inline constexpr Operator<GateArgs, engram_ops_engram_gate, engram_ops_engram_gate_plan>
    engram_gate;
inline constexpr Operator<GatherArgs, engram_ops_gather_block_quantized,
                          engram_ops_gather_block_quantized_plan>
    gather_block_quantized;
inline constexpr Operator<ConvArgs, engram_ops_causal_conv_with_state,
                          engram_ops_causal_conv_with_state_plan>
    causal_conv_with_state;
inline constexpr Operator<ConvArgs, engram_ops_varlen_causal_conv_with_state,
                          engram_ops_varlen_causal_conv_with_state_plan>
    varlen_causal_conv_with_state;

}  // namespace ops
}  // namespace api
}  // namespace engram
