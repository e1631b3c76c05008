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
    op.state_channels_last = true;
  } else {
    expect_rank("input", args.input, 3, "(sequences, channels, tokens)");
    op.spans = {input[0] * input[2], input[0]};
    op.channels = input[1];
  }
  return op;
}

void plan_taps(const ConvArgs& args, ConvOp& op) {
  const Shape& weight = args.weight.shape;
  expect_present("weight", args.weight);
  expect_dtype("weight", args.weight, {args.input.dtype});
  if (weight.rank() != 3 || weight[0] != op.channels || weight[1] != 1 || weight[2] < 1) {
    bad_value("weight: the shape is {}, but must be ({}, 1, kernel size of at least 1)",
              weight.text(), op.channels);
  }
  if (args.dilation < 1 || args.dilation > kMaxConvHistory) {
    bad_value("dilation: {} is not from 1 to {}", args.dilation, kMaxConvHistory);
  }
  if (weight[2] - 1 > kMaxConvHistory / args.dilation) {
    bad_value("dilation: {} with a kernel of {} gives a state longer than the limit of {}",
              args.dilation, weight[2], kMaxConvHistory);
  }
  expect_dtype("bias", args.bias, {args.input.dtype});
  expect_shape("bias", args.bias, {op.channels}, "one for each channel");
  op.kernel = static_cast<int32_t>(weight[2]);
  op.dilation = static_cast<int32_t>(args.dilation);
}

}  // namespace

Plan<ConvOp> plan(const ConvArgs& args) {
  expect_floats("input", args.input);
  const Shape& input = args.input.shape;
  ConvOp op = plan_input(args);
  op.dtype = args.input.dtype;
  op.silu = is_silu(args.activation);
  plan_taps(args, op);

  const int64_t sequences = op.spans.sequences;
  const Shape state = op.state_channels_last
                          ? Shape{sequences, op.history()}.plus(input.slice(2, input.rank()))
                          : Shape{sequences, op.channels, op.history()};
  const char* past_name = conv_past_name(args.packed);
  if (args.packed) expect_present(past_name, args.past);
  expect_dtype(past_name, args.past, {op.dtype});
  expect_shape(past_name, args.past, state,
               "(kernel size - 1) * dilation inputs of each sequence and channel");

  Results results{Result{"output", op.dtype, input},
                  Result{args.packed ? "final_state" : "present_state", op.dtype, state}};
  if (args.packed) {
    results[2] = plan_state_update(args.state_update_capacity, args.capture_count, sequences,
                                   op.dtype, op.channels);
    op.capacity = static_cast<int32_t>(args.state_update_capacity);
  }
  return {op, results};
}

}  // namespace engram
