// `engram overlay`: what an overlay holds, and which tokens read its rows.
#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <numeric>
#include <unordered_set>

#include "commands/run_files.hpp"
#include "engram/engram.hpp"
#include "formats/units.hpp"

namespace engram::cli {
namespace {

using Json = nlohmann::ordered_json;

Json describe_part(const engram_overlay_info& part) {
  const std::span values(part.values, part.rows * part.width);
  const double squares = std::transform_reduce(values.begin(), values.end(), 0.0, std::plus(),
                                               [](double x) { return x * x; });
  return {{"layer", part.layer < 0 ? Json() : Json(part.layer)},
          {"mode", part.mode},
          {"rows", part.rows},
          {"width", part.width},
          {"rms", values.empty() ? 0 : std::sqrt(squares / std::ssize(values))},
          {"table_rows", part.table_rows == 0 ? Json() : Json(part.table_rows)},
          {"records_hash", part.records_hash != 0}};
}

/// The rows that the overlay changes in the checkpoint's table. Throws if it is for another.
std::unordered_set<int64_t> changed_rows(const Overlay& overlay, const Source& source) {
  const Table table = Table::load(source.get(), {.placement = "disk", .cache_bytes = -1});
  table.set_overlay({&overlay, 1});
  std::unordered_set<int64_t> rows;
  for (int32_t i = 0; i < overlay.info().parts; ++i) {
    const Overlay part = overlay.part(i);
    if (engram_table_set_overlay(table.get(), Overlay::list({&part, 1}).data(), nullptr) !=
        ENGRAM_OK) {
      continue;  // another layer's
    }
    const engram_overlay_info info = part.info();
    rows.insert(info.row_ids, info.row_ids + info.rows);
  }
  return rows;
}

Json readers(const OverlayOptions& options, const std::unordered_set<int64_t>& changed) {
  Array ids = read_ids(options.ids);
  if (ids.shape.size() == 1) ids.shape = {1, ids.size()};
  const Vocabulary vocabulary = read_vocabulary(options.tokenizer, options.source);
  const Hasher hasher = Hasher::load(options.source.get());
  const int64_t heads = hasher.info().heads;
  Array rows = Array::zeros(ENGRAM_INT64, with_axes(ids.shape, {heads}));
  hasher.run({.input_ids = Tensor(ids.bytes.data(), ENGRAM_INT64, ids.shape)},
             Tensor(rows.bytes.data(), ENGRAM_INT64, rows.shape));

  Json tokens = Json::array();
  for (int64_t t = 0; t < ids.size(); ++t) {
    const auto count = std::ranges::count_if(rows.as<int64_t>().subspan(t * heads, heads),
                                             [&](int64_t row) { return changed.contains(row); });
    if (count == 0) continue;
    const int64_t id = ids.as<int64_t>()[t];
    tokens.push_back({{"sequence", t / ids.shape[1]},
                      {"position", t % ids.shape[1]},
                      {"id", id},
                      {"text", vocabulary.contains(id) ? Json(vocabulary.at(id)) : Json()},
                      {"rows", count}});
  }
  return {{"tokens", ids.size()}, {"heads", heads}, {"readers", tokens}};
}

void print_part(const Json& part) {
  fmt::print("{}: {} {} rows of {}, RMS {:.3g}\n",
             part["layer"].is_null() ? "any layer" : "layer " + part["layer"].dump(),
             part["mode"] == "add" ? "adds to" : "replaces", count_text(part["rows"]),
             part["width"].dump(), part["rms"].get<double>());
  if (part["table_rows"].is_null()) return;
  fmt::print("  for a table of {} rows{}\n", count_text(part["table_rows"]),
             part["records_hash"].get<bool>() ? ", whose hash constants it records" : "");
}

void print_readers(const Json& text) {
  fmt::print("\n{} of {} tokens read its rows\n", count_text(std::ssize(text["readers"])),
             count_text(text["tokens"]));
  if (text["readers"].empty()) return;
  fmt::print("sequence  position      id   rows  text\n");
  for (const Json& token : text["readers"]) {
    // Quoted and in ASCII, so that no token can steer the terminal.
    fmt::print("{:>8}  {:>8}  {:>6}  {:>5}  {}\n", token["sequence"].dump(),
               token["position"].dump(), token["id"].dump(),
               token["rows"].dump() + '/' + text["heads"].dump(),
               token["text"].is_null() ? "" : token["text"].dump(-1, ' ', true));
  }
}

}  // namespace

void show_overlay(const OverlayOptions& options) {
  const Overlay overlay = Overlay::load(options.overlay);
  Json all;
  for (int32_t i = 0; i < overlay.info().parts; ++i) {
    all["parts"].push_back(describe_part(overlay.info(i)));
  }
  if (!options.source.path.empty()) {
    const auto changed = changed_rows(overlay, options.source);
    if (!options.ids.empty()) all.update(readers(options, changed));
  }
  if (options.json) return fmt::print("{}\n", all.dump(2));
  for (const Json& part : all["parts"]) print_part(part);
  if (all.contains("readers")) print_readers(all);
}

}  // namespace engram::cli
