#include "backends/webgpu/onnx_ops/operators.hpp"

namespace engram::webgpu {
namespace {

/// See shaders/onnx_ops/hash_setup.wgsl.
int64_t constant_count(const HashOp& op) { return 1 + op.order + 3 * int64_t{op.heads()}; }

void write_ids(const Device& device, const CheckedSpans& spans, const HashOp& op,
               IntArray constants) {
  const int64_t past_count = op.spans.sequences * op.history();
  Dispatch hash = spans.kernel("onnx_ops/hash");
  hash.bind("constants", constants, constant_count(op))
      .bind("ids", op.ids, op.spans.tokens)
      .bind("past_ids", op.past_ids, past_count)
      .bind("segments", op.segments, op.spans.tokens)
      .bind("past_segments", op.past_segments, past_count)
      .set("order", op.order)
      .set("heads_per_order", op.heads_per_order)
      .set("reset_on_eos", op.reset_on_eos);
  const int64_t heads = op.heads();
  const int64_t size = device.fit("one token's hash_ids", heads * op.id_bytes);
  for_each_window(op.spans.tokens, size, [&](Window tokens) {
    hash.bind("hash_ids", IntArray{op.hash_ids, op.id_bytes}, tokens.count * heads,
              tokens.first * heads)
        .set("first_token", tokens.first)
        .run_threads(tokens.count * heads);
  });
}

/// `capacity` is 0 but for state_update.
struct HashState {
  IntArray constants;
  IntArray values;
  IntArray past;
  IntArray present;
  int64_t capacity = 0;
};

void write_state(const CheckedSpans& spans, const HashOp& op, const HashState& state) {
  if (!state.present.data) return;
  const int64_t sequences = op.spans.sequences;
  const int64_t histories = sequences * std::max<int64_t>(state.capacity, 1);
  spans.kernel("onnx_ops/hash_state")
      .bind("capture_count", op.capture_count, sequences)
      .bind("constants", state.constants, 1)
      .bind("values", state.values, op.spans.tokens)
      .bind("past", state.past, sequences * op.history())
      .bind("present", state.present, histories * op.history())
      .set("capacity", state.capacity)
      .set("pad_id", op.pad_id)
      .set("history", op.history())
      .run_threads(histories);
}

}  // namespace

void WebGpuOperators::hash(const HashOp& op, const OperatorRun& run) const {
  const int64_t count = constant_count(op);
  const IntArray constants{run.scratch.device(bytes_of(DType::kI64, count)), 8};
  Commands commands(device_);
  const CheckedSpans spans(commands, op.spans, run);
  commands.kernel("onnx_ops/hash_setup")
      .bind("multipliers", op.multipliers, op.order)
      .bind("sizes", op.sizes, op.heads())
      .bind("head_offsets", op.head_offsets, op.heads())
      .bind("eos", op.eos, 1)
      .bind("constants", constants, count)
      .set("pad_id", op.pad_id)
      .set("order", op.order)
      .run_threads(op.heads() + 1);
  write_ids(device_, spans, op, constants);
  write_state(spans, op,
              {constants, op.ids, op.past_ids, {op.state_update, op.id_bytes}, op.capacity});
  // Last, since these may overwrite the past.
  write_state(spans, op, {constants, op.ids, op.past_ids, {op.present_ids, op.id_bytes}});
  write_state(spans, op, {{}, op.segments, op.past_segments, {op.present_segments, 4}});
  commands.submit();
}

}  // namespace engram::webgpu
