#include "backends/webgpu/onnx_ops/operators.hpp"

namespace engram::webgpu {

void WebGpuOperators::gate(const GateOp& op, const OperatorRun& /*run*/) const {
  const int64_t value_bytes = bytes_of(op.dtype, op.width);
  const int64_t token_bytes = op.streams * value_bytes;
  const Choice access = access_choice(op.dtype, op.width,
                                      {op.key, op.query, op.value, op.key_scale, op.query_scale,
                                       op.conv_scale, op.output, op.normed});
  Commands commands(device_);
  Dispatch gate = commands.kernel(
      "onnx_ops/gate", {dtype_choice(op.dtype), access, threads_choice(op.width, "128")});
  gate.bind("key_scale", op.key_scale, token_bytes)
      .bind("query_scale", op.query_scale, token_bytes)
      .bind("conv_scale", op.conv_scale, token_bytes)
      .set("streams", op.streams)
      .set("width", op.width)
      .set_float("epsilon", op.epsilon);
  for_each_window(op.tokens, device_.fit("one token's key", token_bytes), [&](Window tokens) {
    const auto bind = [&](std::string_view name, Address array, int64_t bytes) {
      gate.bind(name, array + tokens.first * bytes, tokens.count * bytes);
    };
    bind("key", op.key, token_bytes);
    bind("query", op.query, token_bytes);
    bind("value", op.value, value_bytes);
    bind("gated", op.output, token_bytes);
    bind("normed", op.normed, token_bytes);
    gate.run_groups(tokens.count * op.streams);
  });
  commands.submit();
}

}  // namespace engram::webgpu
