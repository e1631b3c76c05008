#include "onnx_ops/operators.hpp"

#include "base/error.hpp"
#include "onnx_ops/launch.hpp"
#include "onnx_ops/named_rows.hpp"

namespace engram {
namespace {

/// A graph cannot wait for sizes that are on its device, so there the kernel checks them.
void check_vocab_sizes(const OperatorLaunch& launch, const HashArgs& args) {
  const Tensor& given = args.vocab_sizes;
  if ((launch.is_captured() || args.vocab_sizes_checked) && !given.place.is_host()) return;
  const IntArray sizes = launch.staging().to_host("vocab_sizes", given, launch.queue()).ints();
  for (int64_t j = 0; j < given.elements(); ++j) {
    if (sizes[j] <= 0) bad_value("vocab_sizes: entry {} is {}, but must be positive", j, sizes[j]);
  }
}

void check_indices(GatherOp op, const Tensor& on_host) {
  op.indices = on_host.ints();
  for (int64_t i = 0; i < op.count; ++i) {
    if (op.row_at(i) >= 0) continue;
    bad_value("indices: entry {} is {}, but must be from {} to {} for an axis of {}", i,
              op.indices[i], -op.rows, op.rows - 1, op.rows);
  }
}

/// Left out, it takes its counts and its capacity with it.
template <class Op>
void set_state_update(Op& op, Address update, const OperatorLaunch& launch, const Tensor& counts) {
  op.state_update = update;
  if (update) {
    op.capture_count = launch.integers("capture_count", counts);
  } else {
    op.capacity = 0;
  }
}

/// The past and the present are the window's last slot.
void divide_window(ConvOp& op, int64_t window) {
  if (window <= 1) return;
  const int64_t bytes = bytes_of(op.dtype, (window - 1) * op.state_elements());
  if (op.past) op.past = op.past + bytes;
  if (!op.present) return;
  op.earlier_states = static_cast<int32_t>(window - 1);
  op.earlier = op.present;
  op.present = op.present + bytes;
}

void launch_gather(const OperatorLaunch& launch, const GatherArgs& args, GatherOp op) {
  op.data = launch.input("data", args.data);
  op.indices = launch.integers("indices", args.indices);
  op.scales = launch.input("scales", args.scales);
  op.zero_points = launch.input("zero_points", args.zero_points);
  op.output = launch.output(0);
  if (!op.output) return;
  if (op.rows == 0) {
    const int64_t bytes = bytes_of(op.dtype, op.outer * op.count * op.inner);
    launch.backend().zero(op.output, bytes, launch.queue());
  } else {
    launch.kernels().gather(op, launch.run());
  }
  launch.finish();
}

}  // namespace

void run(const HashArgs& args, HashOp op, const OperatorCall& call) {
  const OperatorLaunch launch({{"input_ids", args.input_ids},
                               {"multipliers", args.multipliers},
                               {"vocab_sizes", args.vocab_sizes},
                               {kOffsetsName, args.offsets},
                               {"past_ids", args.past_ids, 1},
                               {"head_offsets", args.head_offsets},
                               {"eos_token_id", args.eos_token_id},
                               {"segment_ids", args.segment_ids},
                               {"past_segment_ids", args.past_segment_ids, 2},
                               {"capture_count", args.capture_count}},
                              call);
  check_vocab_sizes(launch, args);
  op.spans = launch.with_offsets(op.spans, args.offsets);
  op.ids = launch.integers("input_ids", args.input_ids);
  op.multipliers = launch.integers("multipliers", args.multipliers);
  op.sizes = launch.integers("vocab_sizes", args.vocab_sizes);
  op.head_offsets = launch.integers("head_offsets", args.head_offsets);
  op.eos = launch.integers("eos_token_id", args.eos_token_id);
  op.past_ids = launch.integers("past_ids", args.past_ids);
  op.segments = launch.integers("segment_ids", args.segment_ids);
  op.past_segments = launch.integers("past_segment_ids", args.past_segment_ids);
  op.hash_ids = launch.output(0);
  op.present_ids = launch.output(1);
  op.present_segments = launch.output(2);
  set_state_update(op, launch.output(3), launch, args.capture_count);
  if (!op.hash_ids && !op.present_ids) return;
  launch.kernels().hash(op, launch.run(args.offsets || launch.is_captured()));
  launch.finish();
}

void run(const GateArgs& args, GateOp op, const OperatorCall& call) {
  const OperatorLaunch launch({{"key", args.key},
                               {"query", args.query},
                               {"value", args.value},
                               {"key_norm_scale", args.key_norm_scale},
                               {"query_norm_scale", args.query_norm_scale},
                               {"conv_norm_scale", args.conv_norm_scale}},
                              call);
  op.key = launch.input("key", args.key);
  op.query = launch.input("query", args.query);
  op.value = launch.input("value", args.value);
  op.key_scale = launch.input("key_norm_scale", args.key_norm_scale);
  op.query_scale = launch.input("query_norm_scale", args.query_norm_scale);
  op.output = launch.output(0);
  op.normed = launch.output(1);
  if (op.normed) op.conv_scale = launch.input("conv_norm_scale", args.conv_norm_scale);
  if (!op.output) return;
  launch.kernels().gate(op, launch.run());
  launch.finish();
}

void run(const GatherArgs& args, GatherOp op, const OperatorCall& call) {
  const OperatorLaunch launch({{"data", args.data},
                               {"indices", args.indices},
                               {"scales", args.scales},
                               {"zero_points", args.zero_points}},
                              call);
  const bool must_check = args.out_of_range == "error";
  const bool must_copy = !launch.backend().place().is_host() || !args.data.is_contiguous();
  const bool only_named_rows = must_copy && can_copy_named_rows(args, op);
  if (!must_check && !only_named_rows) return launch_gather(launch, args, op);

  const Tensor indices = launch.staging().to_host("indices", args.indices, launch.queue());
  if (must_check) check_indices(op, indices);
  if (!only_named_rows) return launch_gather(launch, args, op);
  op.indices = indices.ints();
  const GatherArgs rows = copy_named_rows(args, op, launch.staging(), launch.queue().threads);
  launch_gather(launch, rows, plan(rows).op);
}

void run(const ConvArgs& args, ConvOp op, const OperatorCall& call) {
  const char* past_name = conv_past_name(args.packed);
  const OperatorLaunch launch({{"input", args.input},
                               {"weight", args.weight},
                               {kOffsetsName, args.offsets},
                               {"bias", args.bias},
                               {past_name, args.past, 1},
                               {"capture_count", args.capture_count}},
                              call);
  op.spans = launch.with_offsets(op.spans, args.offsets);
  op.input = launch.input("input", args.input);
  if (op.input) op.input = op.input + bytes_of(op.dtype, args.input_channel_offset);
  op.weight = launch.input("weight", args.weight);
  op.bias = launch.input("bias", args.bias);
  op.past = launch.input(past_name, args.past);
  op.output = launch.output(0);
  op.present = launch.output(1);
  set_state_update(op, launch.output(2), launch, args.capture_count);
  divide_window(op, args.state_window);
  if (!op.output && !op.present && !op.state_update) return;
  launch.kernels().conv(op, launch.run(static_cast<bool>(args.offsets)));
  launch.finish();
}

}  // namespace engram
