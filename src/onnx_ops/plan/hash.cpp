#include <utility>

#include "base/error.hpp"
#include "onnx_ops/plan/plan.hpp"

namespace engram {
namespace {

void check_attributes(const HashArgs& args) {
  if (args.max_ngram_size < 2) {
    bad_value("max_ngram_size: it is {}, but must be at least 2", args.max_ngram_size);
  }
  if (args.n_head_per_ngram < 1) {
    bad_value("n_head_per_ngram: it is {}, but must be at least 1", args.n_head_per_ngram);
  }
  if (args.max_ngram_size - 1 > kMaxHashHeads / args.n_head_per_ngram) {
    bad_value("max_ngram_size: {} with n_head_per_ngram {} gives more than the limit of {} heads",
              args.max_ngram_size, args.n_head_per_ngram, kMaxHashHeads);
  }
  if (args.input_ids.dtype == DType::kI32 && !std::in_range<int32_t>(args.pad_id)) {
    bad_value("pad_id: {} does not fit int32, the type of input_ids", args.pad_id);
  }
}

void check_constants(const HashArgs& args, int64_t heads) {
  const DType id = args.input_ids.dtype;
  expect_present("multipliers", args.multipliers);
  expect_dtype("multipliers", args.multipliers, {id});
  if (args.multipliers.rank() != 1 || args.multipliers.shape[0] < args.max_ngram_size) {
    bad_value("multipliers: the shape is {}, but must be one axis of at least {} (max_ngram_size)",
              args.multipliers.shape.text(), args.max_ngram_size);
  }
  constexpr std::string_view kEachHead = "(max_ngram_size - 1) * n_head_per_ngram";
  expect_present("vocab_sizes", args.vocab_sizes);
  expect_dtype("vocab_sizes", args.vocab_sizes, {id});
  expect_shape("vocab_sizes", args.vocab_sizes, {heads}, kEachHead);
  expect_dtype("head_offsets", args.head_offsets, {id});
  expect_shape("head_offsets", args.head_offsets, {heads}, kEachHead);
  expect_dtype("eos_token_id", args.eos_token_id, {id});
  if (args.eos_token_id && args.eos_token_id.elements() != 1) {
    bad_value("eos_token_id: the shape is {}, but it must hold one element",
              args.eos_token_id.shape.text());
  }
}

void check_history(const HashArgs& args, const Shape& state) {
  constexpr std::string_view kState = "sequences, max_ngram_size - 1";
  expect_dtype("past_ids", args.past_ids, {args.input_ids.dtype});
  expect_shape("past_ids", args.past_ids, state, kState);
  expect_dtype("segment_ids", args.segment_ids, {DType::kI32});
  expect_shape("segment_ids", args.segment_ids, args.input_ids.shape, "like input_ids");
  if (args.past_segment_ids && !args.segment_ids) {
    bad_value("past_segment_ids: this needs segment_ids, which was not given");
  }
  expect_dtype("past_segment_ids", args.past_segment_ids, {DType::kI32});
  expect_shape("past_segment_ids", args.past_segment_ids, state, kState);
}

Spans plan_spans(const HashArgs& args) {
  if (args.packed) {
    expect_rank("input_ids", args.input_ids, 1, "(tokens)");
    return plan_packed(args.offsets, args.input_ids.elements());
  }
  expect_rank("input_ids", args.input_ids, 2, "(sequences, tokens)");
  return {args.input_ids.elements(), args.input_ids.shape[0]};
}

}  // namespace

Plan<HashOp> plan(const HashArgs& args) {
  expect_present("input_ids", args.input_ids);
  expect_dtype("input_ids", args.input_ids, {DType::kI32, DType::kI64});
  check_attributes(args);
  const DType id = args.input_ids.dtype;

  HashOp op;
  op.spans = plan_spans(args);
  op.order = static_cast<int32_t>(args.max_ngram_size);
  op.heads_per_order = static_cast<int32_t>(args.n_head_per_ngram);
  op.id_bytes = static_cast<int32_t>(bytes_of(id));
  op.reset_on_eos = args.reset_on_eos && args.eos_token_id;
  op.pad_id = args.pad_id;

  const Shape state{op.spans.sequences, op.history()};
  check_constants(args, op.heads());
  check_history(args, state);

  Results results{Result{"hash_ids", id, args.input_ids.shape.plus({op.heads()})},
                  Result{"present_ids", id, state}};
  if (args.packed) {
    results[2] = {"present_segment_ids", args.segment_ids.dtype, state, "segment_ids"};
    results[3] = plan_state_update(args.state_update_capacity, args.capture_count,
                                   op.spans.sequences, id, op.history());
    op.capacity = static_cast<int32_t>(args.state_update_capacity);
  }
  return {op, results};
}

}  // namespace engram
