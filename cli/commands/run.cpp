#include <fmt/core.h>

#include <cmath>

#include "commands/commands.hpp"
#include "commands/run_files.hpp"
#include "formats/npy.hpp"
#include "formats/refuse.hpp"
#include "formats/units.hpp"
#include "layer/call.hpp"
#include "layer/floats.hpp"
#include "layer/loading.hpp"
#include "report/report.hpp"

namespace engram::cli {
namespace {

/// The plain implementation is slow. The layer is causal, so a sequence's start stands alone.
constexpr int64_t kComparedTokens = 128;

/// The first tokens of the first sequence, as (tokens, channels) in float32.
Array first_tokens(const Array& array, int64_t tokens, int64_t channels) {
  const Shape shape{tokens, channels};
  return to_float({array.dtype, shape, array.bytes.substr(0, byte_count(array.dtype, shape))},
                  ENGRAM_FLOAT32);
}

std::string compare(const LayerOptions& options, const Array& ids, Call& call) {
  const int64_t tokens = std::min(kComparedTokens, ids.shape.back());
  const int64_t channels = call.output().size() / ids.size();
  const Array hidden = first_tokens(call.hidden(), tokens, channels);
  const Array found = first_tokens(call.output(), tokens, channels);

  const Layer reference = load_layer({.source = options.source,
                                      .device = "reference",
                                      .dtype = "float32",
                                      .table = "disk",
                                      .threads = options.threads,
                                      .overlays = options.overlays,
                                      .table_from = options.table_from,
                                      .table_tensor = options.table_tensor});
  Call plain(reference, Array::of(ids.as<int64_t>().first(tokens), {tokens}), hidden);
  plain.run(1);
  const auto expected = plain.output().as<float>();
  double error = 0;
  double term = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(found.as<float>()[i] - expected[i], 2);
    term += std::pow(expected[i] - hidden.as<float>()[i], 2);
  }
  return fmt::format(
      "error against the reference: {:.2e} (relative L2 of the memory term, {} tokens)\n",
      error == 0 ? 0 : std::sqrt(error / term), tokens);
}

void write_outputs(const RunOutputs& outputs, Array result, const std::string& page) {
  std::vector<Output::Contents> all;
  std::string header;
  if (outputs.result) {
    // NumPy has no bfloat16, and float32 holds each of its values exactly.
    if (result.dtype == ENGRAM_BFLOAT16) result = to_float(std::move(result), ENGRAM_FLOAT32);
    header = npy_header(result);
    all.push_back({*outputs.result, {header, result.bytes}});
  }
  if (outputs.report) all.push_back({*outputs.report, {page}});
  Output::write_all(all);
}

/// Whether `hidden` has a batch axis of one that a flat list of ids lacks.
bool has_batch_axis(const Array& ids, const Array& hidden) {
  return ids.shape.size() == 1 && hidden.shape.size() > 2 && hidden.shape[0] == 1 &&
         hidden.shape[1] == ids.size();
}

}  // namespace

void run(const RunOptions& options) {
  // All that can be wrong with the files shows before the table is loaded.
  const RunOutputs outputs(options);
  Array ids = read_ids(options.ids);
  const Vocabulary vocabulary = options.report.empty()
                                    ? Vocabulary{}
                                    : read_vocabulary(options.tokenizer, options.layer.source);
  LayerOptions layer_options = options.layer;
  Array hidden;
  if (!options.hidden.empty()) {
    hidden = read_hidden(options.hidden);
    if (layer_options.dtype.empty()) layer_options.dtype = engram_dtype_name(hidden.dtype);
    if (has_batch_axis(ids, hidden)) ids.shape = {1, ids.size()};
  }

  const Layer layer = load_layer(layer_options);
  if (!options.hidden.empty()) {
    hidden = to_float(std::move(hidden), static_cast<engram_dtype>(layer.info().dtype));
  } else if (options.hidden_seed) {
    hidden = random_hidden(layer, ids.shape, *options.hidden_seed);
  } else {
    hidden = zero_hidden(layer, ids.shape);
  }
  Call call(layer, ids, std::move(hidden));
  const double seconds = call.run(options.repeat);
  Array result = outputs.result ? call.output() : Array{};  // the report's calls write there too
  FILE* summary = outputs.use_standard_output() ? stderr : stdout;
  fmt::print(summary, "{}\n{} tokens in {}: {} tokens a second\n", describe(layer),
             count_text(ids.size()), seconds_text(seconds), count_text(ids.size() / seconds));
  if (options.compare) fmt::print(summary, "{}", compare(options.layer, ids, call));
  const std::string page = !outputs.report ? ""
                                           : render({.title = describe(layer),
                                                     .real_hidden = !options.hidden.empty(),
                                                     .ids = ids,
                                                     .gates = call.gates(),
                                                     .stages = call.stages(),
                                                     .vocabulary = vocabulary});
  // Last, so that a run that fails in any way leaves the older files.
  if (fflush(stdout) != 0) refuse("could not write to standard output");
  write_outputs(outputs, std::move(result), page);
}

}  // namespace engram::cli
