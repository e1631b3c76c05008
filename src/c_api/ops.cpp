#include "engram/ops.h"

#include "backends/registry/devices.hpp"
#include "c_api/boundary.hpp"
#include "onnx_ops/operators.hpp"

namespace engram {
namespace {

static_assert(ENGRAM_OP_MAX_OUTPUTS == kMaxResults);

enum class Form : uint8_t { kDense, kPacked };

void expect_form(Form form, Form owner, std::string_view name, bool is_set) {
  if (!is_set || form == owner) return;
  bad_value("{}: it is set, but only the {} form of the operator has it", name,
            owner == Form::kPacked ? "packed (varlen)" : "dense");
}

Tensor packed_only(Form form, std::string_view name, const engram_tensor* given) {
  expect_form(form, Form::kPacked, name, given != nullptr);
  return to_tensor(name, given);
}

HashArgs read_args(const engram_hash_args* given, Form form) {
  const auto in = read_struct("args", given);
  expect_form(form, Form::kPacked, "state_update_capacity", in.state_update_capacity != 0);
  return {form == Form::kPacked,
          to_tensor("input_ids", in.input_ids),
          to_tensor("multipliers", in.multipliers),
          to_tensor("vocab_sizes", in.vocab_sizes),
          packed_only(form, kOffsetsName, in.cumulative_sequence_length),
          to_tensor("past_ids", in.past_ids),
          to_tensor("head_offsets", in.head_offsets),
          to_tensor("eos_token_id", in.eos_token_id),
          to_tensor("segment_ids", in.segment_ids),
          packed_only(form, "past_segment_ids", in.past_segment_ids),
          packed_only(form, "capture_count", in.capture_count),
          in.max_ngram_size,
          in.n_head_per_ngram,
          in.pad_id,
          in.reset_on_eos != 0,
          in.state_update_capacity,
          in.vocab_sizes_checked != 0};
}

GateArgs read_args(const engram_gate_args* given, Form /*form*/) {
  const auto in = read_struct("args", given);
  return {to_tensor("key", in.key),
          to_tensor("query", in.query),
          to_tensor("value", in.value),
          to_tensor("key_norm_scale", in.key_norm_scale),
          to_tensor("query_norm_scale", in.query_norm_scale),
          to_tensor("conv_norm_scale", in.conv_norm_scale),
          in.epsilon};
}

GatherArgs read_args(const engram_gather_args* given, Form /*form*/) {
  const auto in = read_struct("args", given);
  return {to_tensor("data", in.data),
          to_tensor("indices", in.indices),
          to_tensor("scales", in.scales),
          to_tensor("zero_points", in.zero_points),
          in.gather_axis,
          in.quantize_axis,
          in.block_size,
          in.bits,
          in.out_of_range == nullptr ? "zero" : in.out_of_range};
}

ConvArgs read_args(const engram_conv_args* given, Form form) {
  const auto in = read_struct("args", given);
  const int64_t state_layout = in.state_channels_last == nullptr ? -1 : *in.state_channels_last;
  expect_form(form, Form::kDense, "channels_last", in.channels_last != 0);
  expect_form(form, Form::kDense, "state_channels_last", state_layout != -1);
  expect_form(form, Form::kDense, "state_length", in.state_length != 0);
  expect_form(form, Form::kDense, "state_window", in.state_window != 0);
  expect_form(form, Form::kDense, "input_channels", in.input_channels != 0);
  expect_form(form, Form::kDense, "input_channel_offset", in.input_channel_offset != 0);
  if (in.channels_last != 0 && in.channels_last != 1) {
    bad_value("channels_last: it is {}, but must be 0 or 1", in.channels_last);
  }
  const bool packed = form == Form::kPacked;
  return {packed,
          to_tensor("input", in.input),
          to_tensor("weight", in.weight),
          packed_only(form, kOffsetsName, in.cumulative_sequence_length),
          to_tensor("bias", in.bias),
          to_tensor(conv_past_name(packed), in.past_state),
          packed_only(form, "capture_count", in.capture_count),
          in.activation == nullptr ? "none" : in.activation,
          in.dilation,
          in.state_update_capacity,
          in.channels_last != 0,
          state_layout,
          in.state_length,
          in.state_window,
          in.input_channels,
          in.input_channel_offset};
}

Context& context_named(const char* device) {
  return operator_context(*backend_named(&required("device", device)));
}

OperatorCall read_call(const engram_op_call* given, const Results& results, engram_stream stream) {
  const auto in = read_struct("call", given);
  OperatorCall call{
      results,    {},
      in.device,  [](std::string_view name) -> Backend& { return *backend_named(name); },
      in.threads, stream};
  for (int i = 0; i < kMaxResults; ++i) {
    if (in.outputs[i] == nullptr) continue;
    if (results[i].name == nullptr) bad_value("outputs: this call has no output {}", i);
    call.outputs[i] = to_tensor(results[i].name, in.outputs[i]);
  }
  return call;
}

template <class Given>
engram_status run_operator(const Given* given, Form form, const engram_op_call* call,
                           engram_stream stream) {
  return guarded([&] {
    const auto args = read_args(given, form);
    const auto planned = plan(args);
    run(args, planned.op, read_call(call, planned.results, stream));
  });
}

template <class Given>
engram_status plan_operator(const Given* given, Form form, engram_op_plan* wanted) {
  return guarded([&] {
    const Results results = plan(read_args(given, form)).results;
    engram_op_plan answer{};
    for (int i = 0; i < kMaxResults; ++i) {
      const Result& result = results[i];
      answer.outputs[i] = {result.name, static_cast<int32_t>(result.dtype), result.shape.rank()};
      std::copy(result.shape.begin(), result.shape.end(), answer.outputs[i].shape);
    }
    write_struct("plan", wanted, answer);
  });
}

}  // namespace
}  // namespace engram

#define ENGRAM_DEFINE_OPERATOR(name, Args, form)                                   \
  engram_status engram_ops_##name(const Args* args, const engram_op_call* call,    \
                                  engram_stream stream) {                          \
    return engram::run_operator(args, engram::Form::form, call, stream);           \
  }                                                                                \
  engram_status engram_ops_##name##_plan(const Args* args, engram_op_plan* plan) { \
    return engram::plan_operator(args, engram::Form::form, plan);                  \
  }

ENGRAM_DEFINE_OPERATOR(ngram_hash_mapping, engram_hash_args, kDense)
ENGRAM_DEFINE_OPERATOR(varlen_ngram_hash_mapping, engram_hash_args, kPacked)
ENGRAM_DEFINE_OPERATOR(engram_gate, engram_gate_args, kDense)
ENGRAM_DEFINE_OPERATOR(gather_block_quantized, engram_gather_args, kDense)
ENGRAM_DEFINE_OPERATOR(causal_conv_with_state, engram_conv_args, kDense)
ENGRAM_DEFINE_OPERATOR(varlen_causal_conv_with_state, engram_conv_args, kPacked)

engram_status engram_ops_check(const char* device, engram_stream stream) {
  return engram::guarded([&] { engram::context_named(device).check(true, stream); });
}

engram_status engram_ops_poll(const char* device) {
  return engram::guarded([&] { engram::context_named(device).check(false, nullptr); });
}
