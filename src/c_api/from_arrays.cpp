#include "c_api/handles.hpp"
#include "checkpoint/arrays.hpp"

namespace {

using engram::guarded;
using engram::read_struct;
using engram::required;
using engram::text_or_empty;
using engram::to_tensor;

engram::MatrixArrays to_matrix(const std::string& name, const engram_matrix* given) {
  const auto in = read_struct(name, given);
  engram::MatrixArrays matrix{name, to_tensor(name, in.codes),
                              to_tensor(name + " scales", in.scales),
                              to_tensor(name + " biases", in.biases), text_or_empty(in.gguf_type)};
  if (in.scale != nullptr) matrix.scale = *in.scale;
  return matrix;
}

engram::LayerArrays to_arrays(const engram_layer_arrays& in) {
  engram::LayerArrays arrays{
      .multipliers = to_tensor("multipliers", in.multipliers),
      .head_sizes = to_tensor("head_sizes", in.head_sizes),
      .head_offsets = to_tensor("head_offsets", in.head_offsets),
      .token_map = to_tensor("token_map", in.token_map),
      .vocab_size = in.vocab_size,
      .pad_id = in.pad_id,
      .eos_id = in.eos_id == nullptr ? engram::kNoToken : *in.eos_id,
      .mask_cuts_own_history = in.mask_cuts_own_history != 0,
      .row_width = in.row_width,
      .table = to_matrix("table", in.table),
      .projection = {to_matrix("key_projection", in.key_projection)},
      .bias = to_tensor("bias", in.bias),
      .key_norm = to_tensor("key_norm", in.key_norm),
      .query_norm = to_tensor("query_norm", in.query_norm),
      .conv_norm = to_tensor("conv_norm", in.conv_norm),
      .conv = to_tensor("conv", in.conv),
      .dilation = in.dilation,
      .epsilon = in.epsilon,
      .conv_epsilon = in.conv_epsilon == nullptr ? in.epsilon : *in.conv_epsilon,
      .row_norm = to_tensor("row_norm", in.row_norm),
      .value_norm = to_tensor("value_norm", in.value_norm),
      .stream_offsets = to_tensor("stream_offsets", in.stream_offsets),
      .skipped_ids = to_tensor("skipped_ids", in.skipped_ids)};
  if (in.value_projection != nullptr) {
    arrays.projection.push_back(to_matrix("value_projection", in.value_projection));
  }
  return arrays;
}

}  // namespace

engram_status engram_layer_from_arrays(const engram_layer_arrays* arrays,
                                       const engram_layer_options* options, engram_layer** layer) {
  return guarded([&] {
    const auto in = read_struct("arrays", arrays);
    const engram::Buffer owner = engram::to_owner(in.table_owner);
    engram_layer*& result = required("layer", layer);
    engram::LayerOptions how = engram::to_layer_options(options);
    if (how.given_table)
      engram::bad_value("embedding: a layer from arrays has its table among them");
    how.table_owner = owner;
    const engram::LayerDescription what = engram::describe_arrays(to_arrays(in));
    result = engram::new_layer(what, how, options);
  });
}
