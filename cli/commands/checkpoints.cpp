// The commands that work on checkpoint files without running a layer.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "commands/commands.hpp"
#include "engram/checkpoint.h"
#include "engram/memory.h"
#include "engram/tensor.hpp"
#include "formats/units.hpp"
#include "layer/loading.hpp"
#include "system/progress.hpp"

namespace engram::cli {
namespace {

const char* unless_empty(const std::string& text) { return text.empty() ? nullptr : text.c_str(); }

/// The bytes that are free on this machine. `gpu` is negative if it has none.
struct Room {
  int64_t gpu = -1;
  int64_t host = 0;

  Room() {
    check(engram_device_free_bytes("cpu", &host));
    if (resolve_device("auto") == "cuda") check(engram_device_free_bytes("cuda", &gpu));
  }

  const char* where(int64_t bytes) const {
    if (bytes <= gpu) return bytes <= host ? "fits the GPU or the RAM" : "fits the GPU";
    return bytes <= host ? "fits the RAM" : "disk only";
  }
};

void print_sizes(const nlohmann::ordered_json& layer, const Room& room) {
  fmt::print("\n  the table alone, with {}{} of RAM free\n",
             room.gpu < 0 ? "no GPU and " : bytes_text(room.gpu) + " of the GPU and ",
             bytes_text(room.host));
  const auto print = [&](const std::string& name, int64_t bytes) {
    fmt::print("    {:<11} {:>9}  {}\n", name, bytes_text(bytes), room.where(bytes));
  };
  print("as it is", layer.at("table_bytes"));
  std::vector<std::pair<int64_t, std::string>> sizes;
  for (const auto& type : layer.at("converted_bytes").items())
    sizes.emplace_back(type.value(), type.key());
  std::ranges::sort(sizes);
  for (const auto& [bytes, name] : sizes) print(name, bytes);
}

void print_table(const nlohmann::ordered_json& of) {
  fmt::print("  table         {} rows of {}, {}, {}\n", count_text(of.at("table_rows")),
             of.at("row_width").get<int64_t>(), of.at("table_format").get<std::string>(),
             bytes_text(of.at("table_bytes")));
}

void print_layer(const nlohmann::ordered_json& layer) {
  const auto number = [&](const char* key) { return layer.at(key).get<int64_t>(); };
  const auto text = [&](const char* key) { return layer.at(key).get<std::string>(); };
  const auto size = [&](const char* key) { return bytes_text(number(key)); };

  fmt::print("\nlayer {}\n", number("layer"));
  fmt::print("  hidden state  {} streams of {}, {}\n", number("streams"), number("width"),
             text("dtype"));
  fmt::print("  n-grams       up to {} tokens, {} rows a token, vocabulary of {}\n",
             number("order"), number("heads"), count_text(number("vocab_size")));
  print_table(layer);
  fmt::print("  projection    {} x {}, {}\n", (number("streams") + 1) * number("width"),
             number("heads") * number("row_width"), text("projection_format"));
  fmt::print("  convolution   {}\n", number("conv_kernel") == 0
                                         ? "none"
                                         : fmt::format("kernel {}, dilation {}",
                                                       number("conv_kernel"), number("dilation")));
  fmt::print("  memory        {}, or {} with the table on disk\n", size("memory_bytes"),
             size("weight_bytes"));
}

}  // namespace

void inspect(const InspectOptions& options) {
  const engram_source source = options.source.get();
  const char* text = nullptr;
  check(engram_checkpoint_inspect(&source, &text));
  const auto checkpoint = nlohmann::ordered_json::parse(text);
  if (options.json) {
    fmt::print("{}\n", checkpoint.dump(2));
    return;
  }
  fmt::print("family {}, stored as {}\n", checkpoint.at("family").get<std::string>(),
             checkpoint.at("container").get<std::string>());
  const Room room;
  for (const auto& layer : checkpoint.at("layers")) {
    print_layer(layer);
    print_sizes(layer, room);
  }
  for (const auto& table : checkpoint.value("tables", nlohmann::ordered_json::array())) {
    fmt::print("\ntensor {}, without a layer\n", table.at("tensor").dump());
    print_table(table);
    print_sizes(table, room);
  }
}

void synth(const SynthOptions& options) {
  {
    Progress progress("writing");
    const engram_synth_options given{.struct_size = sizeof given,
                                     .family = options.family.c_str(),
                                     .shape = options.shape.c_str(),
                                     .table_type = unless_empty(options.table_type),
                                     .table_bytes = options.table_bytes,
                                     .seed = options.seed,
                                     .progress = Progress::report,
                                     .progress_user = &progress};
    check(engram_checkpoint_synth(options.folder.c_str(), &given));
  }
  fmt::print("wrote {}\n", options.folder);
}

void convert(const ConvertOptions& options) {
  engram_convert_report report{.struct_size = sizeof report};
  {
    const std::vector<Overlay> overlays = load_overlays(options.overlays);
    const auto list = Overlay::list(overlays);
    Progress progress("converting");
    const std::string device = resolve_device(options.device);
    engram_source source = options.source.get();
    if (options.tensor) source.tensor = options.tensor->c_str();
    const engram_convert_options given{.struct_size = sizeof given,
                                       .table_type = unless_empty(options.table_type),
                                       .overwrite = options.overwrite ? 1 : 0,
                                       .progress = Progress::report,
                                       .progress_user = &progress,
                                       .overlays = list.data(),
                                       .device = device.c_str()};
    check(engram_checkpoint_convert(&source, options.target.c_str(), &given, &report));
  }
  fmt::print("wrote {}\ntable: {}, from {}\n", options.target,
             bytes_text(report.target_table_bytes), bytes_text(report.source_table_bytes));
  fmt::print("error introduced: {:.3g} relative L2, {:.3g} at most\n", report.relative_error,
             report.max_error);
  if (options.overlays.empty()) return;
  fmt::print("error in the merged rows: {:.3g} of their change\n", report.overlay_error);
}

}  // namespace engram::cli
