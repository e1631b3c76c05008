#include "ops/layer_plan.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace engram {
namespace {

void expect_integers(std::string_view name, const Tensor& tensor, const Shape& shape,
                     std::string_view meaning) {
  expect_dtype(name, tensor, {DType::kI32, DType::kI64});
  expect_shape(name, tensor, shape, meaning);
}

void expect_flags(std::string_view name, const Tensor& tensor, const Shape& shape,
                  std::string_view meaning) {
  expect_dtype(name, tensor, {DType::kBool, DType::kU8, DType::kI8, DType::kI32, DType::kI64});
  expect_shape(name, tensor, shape, meaning);
}

/// The tensor has the ids' shape plus (count * width) or (count, width).
void expect_groups(std::string_view name, const Tensor& tensor, const Shape& ids, int64_t count,
                   std::string_view unit, int64_t width) {
  const Shape flat = ids.plus({count * width});
  const Shape split = ids.plus({count, width});
  if (tensor.shape == flat || tensor.shape == split) return;
  if (tensor.rank() == flat.rank() && tensor.shape.slice(0, ids.rank()) == ids) {
    bad_value("{}: the last axis has {} elements, but this layer needs {} ({} {} of {})", name,
              tensor.shape.back(), count * width, count, unit, width);
  }
  bad_value("{}: the shape is {}, but input_ids of shape {} need {} or {}", name,
            tensor.shape.text(), ids.text(), flat.text(), split.text());
}

int64_t count_sequences(const BatchArgs& args) {
  if (!args.cu_seqlens) {
    expect_rank("input_ids", args.input_ids, 2, "(sequences, tokens), or (tokens) with cu_seqlens");
    return args.input_ids.shape[0];
  }
  expect_rank("input_ids", args.input_ids, 1, "(tokens) with cu_seqlens");
  expect_dtype("cu_seqlens", args.cu_seqlens, {DType::kI32, DType::kI64});
  if (args.cu_seqlens.rank() != 1 || args.cu_seqlens.shape[0] == 0) {
    bad_value("cu_seqlens: the shape is {}, but must be (sequences + 1)",
              args.cu_seqlens.shape.text());
  }
  return args.cu_seqlens.shape[0] - 1;
}

void plan_state_arrays(const BatchArgs& args, const Batch& batch) {
  const auto needs_state = [&](std::string_view name, const Tensor& tensor) {
    if (tensor && !batch.state) bad_value("{}: this needs a state, but none was given", name);
  };
  needs_state("slots", args.slots);
  needs_state("has_state", args.has_state);
  needs_state("snapshot", args.snapshot_targets);
  if (args.snapshot_targets) expect_present("snapshot offsets", args.snapshot_offsets);
  if (args.snapshot_offsets) expect_present("snapshot targets", args.snapshot_targets);

  const Shape each{batch.sequences};
  constexpr std::string_view kEach = "one for each sequence";
  expect_integers("slots", args.slots, each, kEach);
  expect_flags("has_state", args.has_state, each, kEach);
  expect_integers("snapshot targets", args.snapshot_targets, each, kEach);
  expect_integers("snapshot offsets", args.snapshot_offsets, each, kEach);
  // With offsets, the sequences past the last slot may be empty ones.
  if (batch.state && !args.slots && !args.cu_seqlens && batch.tokens > 0 &&
      batch.sequences > batch.state.slots) {
    bad_value("state: it has {} slots, but the call has {} sequences", batch.state.slots,
              batch.sequences);
  }
}

}  // namespace

LayerConstants::LayerConstants(const LayerDescription& description, DType activations)
    : shape(description.mixer.shape),
      dtype(activations),
      epsilon(description.mixer.epsilon),
      conv_epsilon(description.mixer.conv_epsilon),
      table_rows(description.table.rows),
      hash(description.hash),
      gate_weight(shape.channels()),
      taps(shape.conv_kernel * shape.channels()) {
  for (int32_t j = 0; j < shape.heads(); ++j) {
    heads.push_back(HeadRange::of(hash.sizes[j], hash.offsets[j]));
  }
  for (int64_t i = 0; i < shape.channels(); ++i) {
    gate_weight[i] = description.mixer.key_norm[i] * description.mixer.query_norm[i];
    for (int64_t j = 0; j < shape.conv_kernel; ++j) {
      taps[j * shape.channels() + i] =
          description.mixer.conv[i * shape.conv_kernel + j] * description.mixer.conv_norm[i];
    }
  }
}

HashParams LayerConstants::hash_params() const {
  return {shape.order,
          shape.heads_per_order,
          hash.vocab_size,
          hash.eos,
          hash.fill,
          hash.mask_cuts_own_history,
          hash.multipliers.data(),
          heads.data(),
          hash.token_map.empty() ? nullptr : hash.token_map.data()};
}

SlotLayout LayerConstants::slot_layout(int32_t max_rollback) const {
  if (max_rollback < 0 || max_rollback > kMaxRollback) {
    bad_value("max_rollback: {} is not from 0 to {}", max_rollback, kMaxRollback);
  }
  SlotLayout layout{std::max(shape.order - 1, shape.conv_history()) + max_rollback, max_rollback};
  if (shape.conv_history() > 0) {
    layout.scale_bytes = static_cast<int32_t>(bytes_of(DType::kF32, shape.streams));
    layout.value_bytes = static_cast<int32_t>(bytes_of(dtype, shape.width));
  }
  return layout;
}

Batch plan_batch(const LayerConstants& layer, const BatchArgs& args, const StateView& state) {
  expect_present("input_ids", args.input_ids);
  expect_dtype("input_ids", args.input_ids, {DType::kI32, DType::kI64});
  Batch batch;
  batch.tokens = args.input_ids.elements();
  batch.sequences = count_sequences(args);
  batch.state = state;
  if (std::max(batch.tokens, batch.sequences) > kMaxTokens) {
    bad_value("input_ids: {} tokens in {} sequences are more than the limit of {} for one call",
              batch.tokens, batch.sequences, kMaxTokens);
  }
  expect_flags("mask", args.mask, args.input_ids.shape, "like input_ids");
  expect_integers("past_ids", args.past_ids, {batch.sequences, layer.shape.order - 1},
                  "for each sequence, one less than the n-gram size");
  plan_state_arrays(args, batch);
  if (args.rows) {
    expect_dtype("rows", args.rows, {layer.dtype});
    expect_groups("rows", args.rows, args.input_ids.shape, layer.shape.heads(), "rows",
                  layer.shape.row_width);
  }
  return batch;
}

void plan_activations(const LayerConstants& layer, const Shape& ids, const ActivationArgs& args) {
  expect_present("hidden", args.hidden);
  expect_dtype("hidden", args.hidden, {layer.dtype});
  expect_groups("hidden", args.hidden, ids, layer.shape.streams, "streams", layer.shape.width);
  expect_present("out", args.out);
  expect_dtype("out", args.out, {layer.dtype});
  expect_shape("out", args.out, args.hidden.shape, "like hidden");
  expect_same_or_apart("out", args.out, "hidden", args.hidden);
  expect_dtype("gates", args.gates, {DType::kF32});
  expect_shape("gates", args.gates, ids.plus({layer.shape.streams}), "one for each stream");
  expect_apart("gates", args.gates, "hidden", args.hidden);
  expect_apart("gates", args.gates, "out", args.out);
}

}  // namespace engram
