#include "batch/arguments.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/overlap.hpp"

namespace engram {
namespace {

int64_t count_sequences(const BatchArgs& args) {
  if (!args.cu_seqlens) {
    expect_rank("input_ids", args.input_ids, 2, "(sequences, tokens), or (tokens) with cu_seqlens");
    return args.input_ids.shape[0];
  }
  expect_rank("input_ids", args.input_ids, 1, "(tokens) with cu_seqlens");
  if (args.cu_seqlens.rank() != 1 || args.cu_seqlens.shape[0] == 0) {
    bad_value("cu_seqlens: the shape is {}, but must be (sequences + 1)",
              args.cu_seqlens.shape.text());
  }
  return args.cu_seqlens.shape[0] - 1;
}

void expect_type(const BatchField& field, const Tensor& tensor) {
  if (field.elements == BatchField::kIntegers) {
    return expect_dtype(field.name, tensor, {DType::kI32, DType::kI64});
  }
  expect_dtype(field.name, tensor,
               {DType::kBool, DType::kU8, DType::kI8, DType::kI32, DType::kI64});
}

void expect_extent(const BatchField& field, const BatchArgs& args, int64_t sequences,
                   int32_t order) {
  const Tensor& tensor = args.*field.argument;
  switch (field.extent) {
    case BatchField::kTokens:
      return expect_shape(field.name, tensor, args.input_ids.shape, "like input_ids");
    case BatchField::kOffsets:
      return expect_shape(field.name, tensor, {sequences + 1}, "sequences + 1");
    case BatchField::kSequences:
      return expect_shape(field.name, tensor, {sequences}, "one for each sequence");
    case BatchField::kHistory:
      return expect_shape(field.name, tensor, {sequences, order - 1},
                          "for each sequence, one less than the n-gram size");
  }
}

}  // namespace

int64_t BatchField::count(const Batch& batch, int32_t order) const {
  switch (extent) {
    case kTokens: return batch.tokens;
    case kOffsets: return batch.sequences + 1;
    case kSequences: break;
    case kHistory: return batch.sequences * (order - 1);
  }
  return batch.sequences;
}

Batch plan_batch(const BatchArgs& args, const HashDescription& hash, const StateView& state) {
  expect_present("input_ids", args.input_ids);
  for (const BatchField& field : kBatchFields) expect_type(field, args.*field.argument);
  Batch batch;
  batch.tokens = args.input_ids.elements();
  batch.sequences = count_sequences(args);
  batch.state = state;
  for (const int64_t id : hash.skipped_ids) {
    batch.skipped_ids[batch.skipped_count++] = static_cast<int32_t>(id);
  }
  if (std::max(batch.tokens, batch.sequences) > kMaxTokens) {
    bad_value("input_ids: {} tokens in {} sequences are more than the limit of {} for one call",
              batch.tokens, batch.sequences, kMaxTokens);
  }
  for (const BatchField& field : kBatchFields) {
    if (!(args.*field.argument)) continue;
    if (field.needs_state && !state) {
      bad_value("{}: this needs a state, but none was given", field.name);
    }
    expect_extent(field, args, batch.sequences, hash.order());
  }
  if (args.snapshot_targets) expect_present("snapshot_offsets", args.snapshot_offsets);
  if (args.snapshot_offsets) expect_present("snapshot_targets", args.snapshot_targets);
  // With offsets, the sequences past the last slot may be empty ones.
  if (state && !args.slots && !args.cu_seqlens && batch.tokens > 0 &&
      batch.sequences > state.slots) {
    bad_value("state: it has {} slots, but the call has {} sequences", state.slots,
              batch.sequences);
  }
  return batch;
}

void expect_apart(std::string_view name, const Tensor& out, const BatchArgs& args) {
  if (!out) return;
  for (const BatchField& field : kBatchFields) {
    expect_apart_from_input(name, out, field.name, args.*field.argument);
  }
  expect_apart_from_input(name, out, "rows", args.rows);
}

Batch carve_arrays(const Batch& sizes, int32_t order, Scratch& scratch) {
  Batch room;
  for (const BatchField& field : kBatchFields) {
    (room.*field.array).data = scratch.device(bytes_of(DType::kI64, field.count(sizes, order)));
  }
  return room;
}

ArrayCopies move_arrays(Batch& batch, const Batch& room, int32_t order) {
  ArrayCopies copies;
  for (size_t i = 0; i < copies.size(); ++i) {
    const BatchField& field = kBatchFields[i];
    IntArray& array = batch.*field.array;
    if (!array) continue;
    copies[i] = {(room.*field.array).data, array.data,
                 field.count(batch, order) * array.element_bytes};
    array.data = copies[i].to;
  }
  return copies;
}

}  // namespace engram
