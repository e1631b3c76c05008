// The six operators' arguments, under ONNX Runtime's names, and their plans. A plan reads no
// array's contents, and no backend checks a shape, a type or an attribute again.
#pragma once

#include "base/tensor.hpp"
#include "onnx_ops/math/conv.hpp"
#include "onnx_ops/math/gate.hpp"
#include "onnx_ops/math/gather.hpp"
#include "onnx_ops/math/hash.hpp"

namespace engram {

constexpr int kMaxResults = 4;
constexpr int64_t kMaxHashHeads = 1024;  // (max_ngram_size - 1) * n_head_per_ngram
constexpr int64_t kMaxStateUpdates = 8;
constexpr int64_t kMaxStateWindow = 8;
constexpr int64_t kMaxConvHistory = (int64_t{1} << 31) - 2;

/// What one output must be.
struct Result {
  const char* name = nullptr;
  DType dtype = DType::kNone;  // kNone if it does not apply to this call
  Shape shape;
  const char* needs = nullptr;  // what would make it apply
};

/// Both are in ONNX's order of outputs. Any output but the first may be left out.
using Results = std::array<Result, kMaxResults>;
using Outputs = std::array<Tensor, kMaxResults>;

template <class Op>
struct Plan {
  Op op;  // with its sizes, but no arrays yet
  Results results;
};

struct HashArgs {
  bool packed = false;  // the varlen form; the dense one lacks the inputs marked "packed"
  Tensor input_ids;
  Tensor multipliers;
  Tensor vocab_sizes;
  Tensor offsets;  // packed: cumulative_sequence_length
  Tensor past_ids;
  Tensor head_offsets;
  Tensor eos_token_id;
  Tensor segment_ids;
  Tensor past_segment_ids;  // packed
  Tensor capture_count;     // packed
  int64_t max_ngram_size = 0;
  int64_t n_head_per_ngram = 0;
  int64_t pad_id = 0;
  bool reset_on_eos = false;
  int64_t state_update_capacity = 0;  // packed
  bool vocab_sizes_checked = false;
};

struct GateArgs {
  Tensor key;
  Tensor query;
  Tensor value;
  Tensor key_norm_scale;
  Tensor query_norm_scale;
  Tensor conv_norm_scale;
  float epsilon = 0;
};

struct GatherArgs {
  Tensor data;
  Tensor indices;
  Tensor scales;
  Tensor zero_points;
  int64_t gather_axis = 0;
  int64_t quantize_axis = 0;
  int64_t block_size = 0;
  int64_t bits = 0;
  std::string_view out_of_range;  // "zero" or "error"
};

struct ConvArgs {
  bool packed = false;
  Tensor input;
  Tensor weight;
  Tensor offsets;  // packed: cumulative_sequence_length
  Tensor bias;
  Tensor past;           // past_state, or the packed form's initial_state
  Tensor capture_count;  // packed
  std::string_view activation;
  int64_t dilation = 0;
  int64_t state_update_capacity = 0;

  // Only the dense form has these.
  bool channels_last = false;
  int64_t state_channels_last = -1;
  int64_t state_length = 0;
  int64_t state_window = 0;
  int64_t input_channels = 0;
  int64_t input_channel_offset = 0;
};

inline const char* conv_past_name(bool packed) { return packed ? "initial_state" : "past_state"; }

Plan<HashOp> plan(const HashArgs& args);
Plan<GateOp> plan(const GateArgs& args);
Plan<GatherOp> plan(const GatherArgs& args);
Plan<ConvOp> plan(const ConvArgs& args);

void expect_outputs(const Results& results, const Outputs& outputs);

// What the plans share.

constexpr const char* kOffsetsName = "cumulative_sequence_length";

/// Present, and float32, float16 or bfloat16.
void expect_floats(std::string_view name, const Tensor& tensor);

/// The sequences of a packed call.
Spans plan_packed(const Tensor& offsets, int64_t tokens);

void expect_within(std::string_view name, int64_t value, int64_t least, int64_t most);

/// Checks state_update_capacity with capture_count, and describes state_update.
Result plan_state_update(int64_t capacity, const Tensor& capture_count, int64_t sequences,
                         DType dtype, int64_t entry_size);

}  // namespace engram
