#include "backends/cpu/decode.hpp"
#include "c_api/handles.hpp"
#include "checkpoint/arrays.hpp"
#include "checkpoint/write/convert.hpp"
#include "checkpoint/write/synth.hpp"

namespace {

using engram::guarded;
using engram::read_struct;
using engram::required;
using engram::to_tensor;

std::string text_or_empty(const char* text) { return text == nullptr ? "" : text; }

engram::DecodeRow fastest_decoder(engram::Encoding encoding) {
  return engram::cpu::row_decoder(engram::cpu::default_isa(), encoding);
}

engram::MatrixArrays to_matrix(const std::string& name, const engram_matrix* given) {
  const auto in = read_struct(name, given);
  engram::MatrixArrays matrix{name, to_tensor(name, in.codes),
                              to_tensor(name + " scales", in.scales),
                              to_tensor(name + " biases", in.biases), text_or_empty(in.gguf_type)};
  if (in.scale != nullptr) matrix.scale = *in.scale;
  return matrix;
}

engram::LayerArrays to_arrays(const engram_layer_arrays* given) {
  const auto in = read_struct("arrays", given);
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
      .conv_epsilon = in.conv_epsilon == nullptr ? in.epsilon : *in.conv_epsilon};
  if (in.value_projection != nullptr) {
    arrays.projection.push_back(to_matrix("value_projection", in.value_projection));
  }
  return arrays;
}

}  // namespace

engram_status engram_checkpoint_inspect(const engram_source* source, const char** json) {
  return guarded([&] {
    thread_local std::string text;
    const char*& result = required("json", json);
    text = engram::inspect_checkpoint(engram::to_source(source));
    result = text.c_str();
  });
}

engram_status engram_checkpoint_files(const engram_source* source, const char** json) {
  return guarded([&] {
    thread_local std::string text;
    const char*& result = required("json", json);
    text = engram::list_checkpoint_files(engram::to_source(source));
    result = text.c_str();
  });
}

engram_status engram_checkpoint_synth(const char* folder, const engram_synth_options* options) {
  return guarded([&] {
    const auto in = options == nullptr ? engram_synth_options{} : read_struct("options", options);
    engram::synth_checkpoint(&required("folder", folder), {text_or_empty(in.family),
                                                           text_or_empty(in.shape),
                                                           text_or_empty(in.table_type),
                                                           in.table_bytes,
                                                           in.seed,
                                                           {in.progress, in.progress_user}});
  });
}

engram_status engram_checkpoint_convert(const engram_source* source, const char* target,
                                        const engram_convert_options* options,
                                        engram_convert_report* report) {
  return guarded([&] {
    const auto in = options == nullptr ? engram_convert_options{} : read_struct("options", options);
    engram::ConvertOptions how{
        fastest_decoder, {}, in.overwrite != 0, {in.progress, in.progress_user}};
    if (in.table_type != nullptr) how.table_type = in.table_type;
    if (report != nullptr) engram::write_struct("report", report, {});  // fails before the work
    const engram::ConvertReport done =
        engram::convert_checkpoint(engram::to_source(source), &required("target", target), how);
    if (report == nullptr) return;
    engram::write_struct(
        "report", report,
        {0, done.relative_error, done.max_error, done.source_table_bytes, done.target_table_bytes});
  });
}

engram_status engram_layer_from_arrays(const engram_layer_arrays* arrays,
                                       const engram_layer_options* options, engram_layer** layer) {
  return guarded([&] {
    engram_layer*& result = required("layer", layer);
    const engram::LayerOptions how = engram::to_layer_options(options);
    const engram::LayerDescription what = engram::describe_arrays(to_arrays(arrays));
    result = new engram_layer{std::make_shared<engram::Layer>(what, how)};
  });
}
