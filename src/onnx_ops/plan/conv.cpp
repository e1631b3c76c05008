#include "base/error.hpp"
#include "onnx_ops/plan/plan.hpp"

namespace engram {
namespace {

bool is_silu(std::string_view activation) {
  if (activation == "silu" || activation == "swish") return true;
  if (activation == "none") return false;
  bad_value("activation: '{}' is unknown; it must be 'none', 'silu' or 'swish'", activation);
}

/// The sequences, the channels and the layout.
ConvOp plan_input(const ConvArgs& args) {
  const Shape& input = args.input.shape;
  ConvOp op;
  op.channels_last = args.packed || args.channels_last;
  if (args.packed) {
    expect_rank("input", args.input, 2, "(tokens, channels)");
    op.spans = plan_packed(args.offsets, input[0]);
    op.channels = input[1];
  } else if (args.channels_last) {
    if (input.rank() < 3) expect_rank("input", args.input, 3, "(sequences, tokens, channels...)");
    op.spans = {input[0] * input[1], input[0]};
    op.channels = input.slice(2, input.rank()).elements();
  } else {
    expect_rank("input", args.input, 3, "(sequences, channels, tokens)");
    op.spans = {input[0] * input[2], input[0]};
    op.channels = input[1];
  }
  return op;
}

/// ONNX Runtime calls these attributes extended, and gives them a meaning for only one kind of
/// call.
void check_extended(const ConvArgs& args) {
  const std::pair<const char*, bool> attributes[] = {
      {"state_channels_last", args.state_channels_last != -1},
      {"state_length", args.state_length != 0},
      {"input_channels", args.input_channels != 0},
      {"input_channel_offset", args.input_channel_offset != 0},
      {"state_update_capacity", args.state_update_capacity != 0}};
  for (const auto& [name, is_set] : attributes) {
    if (!is_set || (args.channels_last && args.input.rank() == 3 && args.state_window == 0))
      continue;
    bad_value(
        "{}: it needs channels_last = 1, an input of 3 axes and state_window = 0, but those are "
        "{}, {} and {}",
        name, +args.channels_last, args.input.shape.text(), args.state_window);
  }
}

/// The state's layout, and the slice of the input's channels.
void plan_channels_last(const ConvArgs& args, ConvOp& op, Shape& output) {
  expect_within("state_channels_last", args.state_channels_last, -1, 1);
  op.state_channels_last = args.state_channels_last != 0;
  const int64_t width = op.channels;
  expect_within("input_channels", args.input_channels, 0, width);
  if (args.input_channels != 0) output[2] = op.channels = args.input_channels;
  op.skipped_channels = width - op.channels;
  if (args.input_channel_offset < 0 || args.input_channel_offset > op.skipped_channels) {
    bad_value("input_channel_offset: it is {}, but must be from 0 to {} for {} of {} channels",
              args.input_channel_offset, op.skipped_channels, op.channels, width);
  }
}

void plan_taps(const ConvArgs& args, ConvOp& op) {
  const Shape& weight = args.weight.shape;
  expect_present("weight", args.weight);
  expect_dtype("weight", args.weight, {args.input.dtype});
  if (weight.rank() != 3 || weight[0] != op.channels || weight[1] != 1 || weight[2] < 1) {
    bad_value("weight: the shape is {}, but must be ({}, 1, kernel size of at least 1)",
              weight.text(), op.channels);
  }
  expect_within("dilation", args.dilation, 1, kMaxConvHistory);
  if (weight[2] - 1 > kMaxConvHistory / args.dilation) {
    bad_value("dilation: {} with a kernel of {} gives a state longer than the limit of {}",
              args.dilation, weight[2], kMaxConvHistory);
  }
  expect_dtype("bias", args.bias, {args.input.dtype});
  expect_shape("bias", args.bias, {op.channels}, "one for each channel");
  op.kernel = static_cast<int32_t>(weight[2]);
  op.dilation = static_cast<int32_t>(args.dilation);
}

void plan_state_length(const ConvArgs& args, ConvOp& op) {
  if (args.state_length == 0) return;
  if (args.state_length < op.reach() || args.state_length > kMaxConvHistory) {
    bad_value(
        "state_length: it is {}, but must be 0, or from {} ((kernel size - 1) * dilation) to {}",
        args.state_length, op.reach(), kMaxConvHistory);
  }
  op.spare_history = static_cast<int32_t>(args.state_length - op.reach());
}

/// `channels` are the output's axes that they lie on.
Shape state_shape(const ConvArgs& args, const ConvOp& op, const Shape& channels) {
  const int64_t sequences = op.spans.sequences;
  const Shape slot = op.state_channels_last ? Shape{sequences, op.history()}.plus(channels)
                                            : Shape{sequences, op.channels, op.history()};
  expect_within("state_window", args.state_window, 0, kMaxStateWindow);
  if (args.state_window == 0) return slot;
  if (slot.rank() == Shape::kMaxRank) {
    bad_value("state_window: with it, the state would have more than the limit of {} axes",
              +Shape::kMaxRank);
  }
  return Shape{args.state_window}.plus(slot);
}

}  // namespace

Plan<ConvOp> plan(const ConvArgs& args) {
  expect_floats("input", args.input);
  ConvOp op = plan_input(args);
  if (!args.packed) check_extended(args);
  Shape output = args.input.shape;
  if (args.channels_last) plan_channels_last(args, op, output);
  op.dtype = args.input.dtype;
  op.silu = is_silu(args.activation);
  plan_taps(args, op);
  plan_state_length(args, op);

  const Shape state = state_shape(args, op, output.slice(2, output.rank()));
  const char* past_name = conv_past_name(args.packed);
  if (args.packed) expect_present(past_name, args.past);
  expect_dtype(past_name, args.past, {op.dtype});
  expect_shape(past_name, args.past, state,
               args.state_length != 0
                   ? "state_length inputs of each sequence and channel"
                   : "(kernel size - 1) * dilation inputs of each sequence and channel");

  Results results{Result{"output", op.dtype, output},
                  Result{args.packed ? "final_state" : "present_state", op.dtype, state}};
  const int64_t capacity = args.state_update_capacity;
  if (args.packed) {
    results[2] =
        plan_state_update(capacity, args.capture_count, op.spans.sequences, op.dtype, op.channels);
  } else if (capacity != 0) {
    expect_within("state_update_capacity", capacity, 0, kMaxStateUpdates);
    results[2] = {"state_update", op.dtype, {op.spans.sequences, capacity, op.channels}};
  }
  op.capacity = static_cast<int32_t>(capacity);
  return {op, results};
}

}  // namespace engram
