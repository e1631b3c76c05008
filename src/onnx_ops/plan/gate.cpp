#include "onnx_ops/plan/plan.hpp"

namespace engram {

Plan<GateOp> plan(const GateArgs& args) {
  expect_floats("key", args.key);
  expect_rank("key", args.key, 4, "(sequences, tokens, streams, width)");
  const Shape& key = args.key.shape;
  const DType dtype = args.key.dtype;

  const auto expect = [&](std::string_view name, const Tensor& tensor, const Shape& shape,
                          std::string_view meaning) {
    expect_present(name, tensor);
    expect_dtype(name, tensor, {dtype});
    expect_shape(name, tensor, shape, meaning);
  };
  const Shape scale = key.slice(2, 4);
  constexpr std::string_view kScale = "key's streams and width";
  expect("query", args.query, key, "like key");
  expect("value", args.value, {key[0], key[1], key[3]}, "like key without its streams");
  expect("key_norm_scale", args.key_norm_scale, scale, kScale);
  expect("query_norm_scale", args.query_norm_scale, scale, kScale);
  if (args.conv_norm_scale) expect("conv_norm_scale", args.conv_norm_scale, scale, kScale);

  return {{key[0] * key[1], key[2], key[3], dtype, args.epsilon},
          {Result{"output", dtype, key},
           Result{"gated_value_normed", args.conv_norm_scale.dtype, key, "conv_norm_scale"}}};
}

}  // namespace engram
