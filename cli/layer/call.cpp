#include "layer/call.hpp"

#include <array>
#include <thread>

#include "formats/refuse.hpp"
#include "layer/timing.hpp"

namespace engram::cli {
namespace {

constexpr int kStageRepeats = 3;

/// A GPU would report such an id only after the call.
void expect_within_vocabulary(const Array& ids, int64_t vocab_size) {
  const auto values = ids.as<int64_t>();
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i] < 0 || values[i] >= vocab_size) {
      refuse("--ids: token {} is {}, but the vocabulary has ids from 0 to {}", i, values[i],
             vocab_size - 1);
    }
  }
}

}  // namespace

Call::Call(const Layer& layer, const Array& ids, Array hidden)
    : layer_(layer),
      shape_(ids.shape),
      ids_(layer, ids),
      offsets_(layer, Array::of(std::array<int64_t, 2>{0, ids.size()}, {2})),
      out_(layer, Array::zeros(hidden.dtype, hidden.shape)),
      hidden_(layer, std::move(hidden)) {
  expect_within_vocabulary(ids, layer.info().vocab_size);
}

Batch Call::batch() const {
  return {.input_ids = ids_.tensor(),
          .cu_seqlens = shape_.size() == 1 ? offsets_.tensor() : Tensor{}};
}

double Call::run(int repeats) {
  return median_seconds(layer_, repeats, [&] { layer_.forward(batch(), activations()); });
}

Array& Call::output() {
  layer_.check();
  return out_.fetch();
}

Array Call::gates() {
  Resident gates(layer_, Array::zeros(ENGRAM_FLOAT32, with_axes(shape_, {layer_.info().streams})));
  Activations with_gates = activations();
  with_gates.gates = gates.tensor();
  layer_.forward(batch(), with_gates);
  layer_.check();
  return std::move(gates.fetch());
}

double Call::apply_seconds(double prefetch_seconds) const {
  Times times(layer_);
  for (int i = 0; i < kStageRepeats; ++i) {
    // Only apply waits for a prefetch, so the prefetch is given ample time to finish by itself.
    const Pending pending = layer_.prefetch(batch());
    std::this_thread::sleep_for(std::chrono::duration<double>(1.5 * prefetch_seconds + 1e-3));
    times.measure([&] { layer_.apply(pending, activations()); });
  }
  return times.median();
}

std::vector<Stage> Call::stages() {
  const auto info = layer_.info();
  const Resident row_ids(layer_, Array::zeros(ENGRAM_INT64, with_axes(shape_, {info.heads})));
  const Resident rows(layer_, Array::zeros(static_cast<engram_dtype>(info.dtype),
                                           with_axes(shape_, {info.heads, info.row_width})));
  Batch with_rows = batch();
  with_rows.rows = rows.tensor();
  const auto time = [&](const auto& call) { return median_seconds(layer_, kStageRepeats, call); };

  const double whole = run(kStageRepeats);
  const double hash = time([&] { layer_.row_ids(batch(), row_ids.tensor()); });
  const double fetch = time([&] { layer_.lookup(row_ids.tensor(), rows.tensor()); });
  const double after_rows = time([&] { layer_.forward(with_rows, activations()); });
  const double tail = apply_seconds(whole);
  return {{"Hash", hash},
          {"Fetch and dequantize", fetch},
          {"Projection", std::max(0.0, after_rows - tail)},
          {info.conv_kernel > 0 ? "Gate and convolution" : "Gate", tail},
          {"Whole layer, in one call", whole}};
}

}  // namespace engram::cli
