#include "onnx_ops/plan/plan.hpp"

#include "base/error.hpp"

namespace engram {

void expect_outputs(const Results& results, const Outputs& outputs) {
  expect_present(results[0].name, outputs[0]);
  for (int i = 0; i < kMaxResults; ++i) {
    if (!outputs[i]) continue;
    const Result& result = results[i];
    if (result.dtype == DType::kNone) {
      bad_value("{}: this output needs {}, which was not given", result.name, result.needs);
    }
    expect_dtype(result.name, outputs[i], {result.dtype});
    expect_shape(result.name, outputs[i], result.shape, "as the inputs imply");
  }
}

void expect_floats(std::string_view name, const Tensor& tensor) {
  expect_present(name, tensor);
  expect_dtype(name, tensor, {DType::kF32, DType::kF16, DType::kBf16});
}

Spans plan_packed(const Tensor& offsets, int64_t tokens) {
  expect_present(kOffsetsName, offsets);
  expect_dtype(kOffsetsName, offsets, {DType::kI32});
  if (offsets.rank() != 1 || offsets.shape[0] == 0) {
    bad_value("{}: the shape is {}, but must be (sequences + 1)", kOffsetsName,
              offsets.shape.text());
  }
  const int64_t sequences = offsets.shape[0] - 1;
  if (sequences > tokens || (sequences == 0 && tokens > 0)) {
    bad_value("{}: {} offsets cannot rise strictly from 0 to {}, the number of tokens",
              kOffsetsName, sequences + 1, tokens);
  }
  return {tokens, sequences};
}

void expect_within(std::string_view name, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most)
    bad_value("{}: {} is not from {} to {}", name, value, least, most);
}

Result plan_state_update(int64_t capacity, const Tensor& capture_count, int64_t sequences,
                         DType dtype, int64_t entry_size) {
  expect_within("state_update_capacity", capacity, 0, kMaxStateUpdates);
  if ((capacity > 0) != static_cast<bool>(capture_count)) {
    bad_value("capture_count: it is {} when state_update_capacity is {}",
              capacity > 0 ? "required" : "not allowed", capacity);
  }
  expect_dtype("capture_count", capture_count, {DType::kI32});
  expect_shape("capture_count", capture_count, {sequences}, "one for each sequence");
  return {"state_update", dtype, {sequences, capacity, entry_size}};
}

}  // namespace engram
