#include <fmt/core.h>

#include <random>

#include "commands/commands.hpp"
#include "engram/checkpoint.h"
#include "formats/units.hpp"
#include "layer/loading.hpp"
#include "layer/resident.hpp"
#include "layer/timing.hpp"
#include "system/progress.hpp"
#include "system/temporary_folder.hpp"

namespace engram::cli {
namespace {

constexpr int kFewestCalls = 3;

struct Case {
  const char* kind;
  int64_t sequences;
  int64_t length;

  int64_t tokens() const { return sequences * length; }
};

/// The layer keeps its files open, so the folder is gone before the timing starts.
Layer load_random_layer(LayerOptions options) {
  Progress progress("writing a checkpoint");
  TemporaryFolder folder;
  const engram_synth_options given{
      .struct_size = sizeof given, .progress = Progress::report, .progress_user = &progress};
  check(engram_checkpoint_synth(folder.path().c_str(), &given));
  folder.tie_files_to_process();  // the load is what may run out of memory
  options.source.path = folder.path();
  return load_layer(options);
}

Times measure(const Layer& layer, const Case& batch, double seconds, std::mt19937& random) {
  const Shape shape{batch.sequences, batch.length};
  Array fresh = Array::zeros(ENGRAM_INT64, shape);
  Resident ids(layer, fresh);
  const Resident hidden(layer, random_hidden(layer, shape, 0));
  const Resident out(layer, zero_hidden(layer, shape));
  State state = layer.new_state({.slots = batch.sequences});
  const Batch tokens{.input_ids = ids.tensor(), .state = &state};
  const Activations activations{.hidden = hidden.tensor(), .out = out.tensor()};
  const int64_t vocab_size = layer.info().vocab_size;

  layer.forward(tokens, activations);  // allocates the scratch
  layer.check();
  Times times(layer);
  while (times.count() < kFewestCalls || times.total() < seconds) {
    // Repeated ids would find their rows in a cache.
    for (int64_t& id : fresh.as<int64_t>()) id = random() % vocab_size;
    ids.assign(fresh);
    times.measure([&] { layer.forward(tokens, activations); });
  }
  return times;
}

std::string as_line(const Case& batch, Times& times) {
  return fmt::format("{:<8}{:>7}{:>12}{:>12}{:>12}{:>14}\n", batch.kind, batch.tokens(),
                     seconds_text(times.median()), seconds_text(times.quantile(0.1)),
                     seconds_text(times.quantile(0.9)),
                     count_text(batch.tokens() / times.median()));
}

std::string as_json(const Case& batch, Times& times) {
  return fmt::format(R"({{"kind": "{}", "sequences": {}, "tokens": {}, "calls": {}, )"
                     R"("median_us": {:.1f}, "p10_us": {:.1f}, "p90_us": {:.1f}, )"
                     R"("tokens_per_second": {:.1f}}})",
                     batch.kind, batch.sequences, batch.tokens(), times.count(),
                     times.median() * 1e6, times.quantile(0.1) * 1e6, times.quantile(0.9) * 1e6,
                     batch.tokens() / times.median());
}

void print_json(const Layer& layer, const std::string& results) {
  const auto info = layer.info();
  fmt::print(R"({{"family": "{}", "layer": {}, "device": "{}", "dtype": "{}", "table": "{}", )"
             R"("table_format": "{}", "table_bytes": {}, "results": [{}]}})"
             "\n",
             info.family, info.layer, info.device, engram_dtype_name(info.dtype), info.table,
             info.table_format, info.table_bytes, results);
}

}  // namespace

void bench(const BenchOptions& options) {
  const Layer layer = options.layer.source.path.empty() ? load_random_layer(options.layer)
                                                        : load_layer(options.layer);
  std::vector<Case> cases;
  cases.reserve(options.decode.size() + options.prefill.size());
  for (const int64_t sequences : options.decode) cases.push_back({"decode", sequences, 1});
  for (const int64_t length : options.prefill) cases.push_back({"prefill", 1, length});

  if (!options.json) {
    fmt::print("{}\n\n{:<8}{:>7}{:>12}{:>12}{:>12}{:>14}\n", describe(layer), "", "tokens",
               "median", "p10", "p90", "tokens/s");
  }
  std::mt19937 random(std::random_device{}());  // a second run must not meet the first one's rows
  std::string results;
  for (const Case& batch : cases) {
    Times times = measure(layer, batch, options.seconds, random);
    if (options.json) {
      results += (results.empty() ? "\n  " : ",\n  ") + as_json(batch, times);
    } else {
      fmt::print("{}", as_line(batch, times));
    }
  }
  if (options.json) print_json(layer, results);
}

}  // namespace engram::cli
