#include "checkpoint/overlay_file.hpp"

#include <filesystem>

#include "base/error.hpp"
#include "checkpoint/accounting.hpp"
#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/write/safetensors_writer.hpp"

namespace engram {
namespace {

constexpr int64_t kVersion = 1;

/// The sum of w[i] * (2 * i + 1) modulo 2^64, over the 32-bit words of the ids and then the values.
/// The factors are odd, so a change to any one word shows.
std::string checksum_of(const OverlayRows& rows) {
  uint64_t sum = 0;
  uint64_t factor = 1;
  for (const auto bytes :
       {std::as_bytes(std::span(rows.ids)), std::as_bytes(std::span(rows.values))}) {
    for (size_t at = 0; at < bytes.size(); at += 4, factor += 2) {
      sum += load<uint32_t>(&bytes[at]) * factor;
    }
  }
  return fmt::format("{:016x}", sum);
}

OverlayPart checked_part(OverlayRows rows, TableIdentity target, const std::string& where) {
  OverlayPart part{std::make_shared<OverlayRows>(std::move(rows)), std::move(target)};
  if (const std::string flaw = flaw_of(part); !flaw.empty()) bad_checkpoint("{}: {}", where, flaw);
  return part;
}

OverlayRows read_rows(const StoredTensor& ids, const StoredTensor& values, int32_t width) {
  if (ids.shape.rank() != 1 || values.shape != Shape{ids.shape[0], width}) {
    bad_checkpoint(
        "{} has the shape {} and its ids have {}, but they must be (rows, {}) and (rows)",
        values.where(), values.shape.text(), ids.shape.text(), width);
  }
  if (ids.shape[0] == 0) return {};
  return {false, read_integers(ids, ids.shape[0]), read_floats(values, values.shape.elements())};
}

OverlayPart read_part(const Container& container, const Json& entry, size_t index) {
  entry.for_each([](const std::string& key, const Json& value) {
    for (const char* known :
         {"mode", "checksum", "layer", "table_rows", "width", "multipliers", "head_sizes"}) {
      if (key == known) return;
    }
    bad_checkpoint("{} is no key of an overlay", value.where());
  });
  const TableIdentity target{static_cast<int32_t>(entry["layer"].integer(-1, INT32_MAX)),
                             entry["table_rows"].integer(0, INT64_MAX),
                             static_cast<int32_t>(entry["width"].integer(1, INT32_MAX)),
                             entry["multipliers"].integers(INT64_MIN, INT64_MAX),
                             entry["head_sizes"].integers(1, INT64_MAX)};
  OverlayRows rows =
      read_rows(container.get(fmt::format("overlay.{}.row_ids", index)),
                container.get(fmt::format("overlay.{}.values", index)), target.width);
  const std::string& mode = entry["mode"].text();
  if (mode != "add" && mode != "replace") {
    bad_checkpoint("{} is '{:.40}', but must be add or replace", entry["mode"].where(), mode);
  }
  rows.replaces = mode == "replace";
  if (entry["checksum"].text() != checksum_of(rows)) {
    bad_checkpoint("{}: the overlay is damaged: the rows of part {} do not have their checksum",
                   container.path, index);
  }
  return checked_part(std::move(rows), target, container.path);
}

/// "PLEO", a count and a width, int32 ids, and float32 replacements.
OverlayPart read_pleo(const File& file) {
  constexpr int64_t kHeader = 12;
  std::array<uint32_t, 2> sizes{};
  if (file.size() >= kHeader) file.read(sizes.data(), 4, sizeof sizes);
  const auto [count, width] = sizes;
  const int64_t row_bytes = 4 * (int64_t{width} + 1);
  if (width == 0 || width > INT32_MAX || (file.size() - kHeader) % row_bytes != 0 ||
      (file.size() - kHeader) / row_bytes != count) {
    bad_checkpoint("{}: the overlay is damaged: {} rows of {} values do not make its {} bytes",
                   file.path(), count, width, file.size());
  }
  std::vector<int32_t> ids(count);
  file.read(ids.data(), kHeader, 4 * std::ssize(ids));
  OverlayRows rows{true, {ids.begin(), ids.end()}, std::vector<float>(size_t{count} * width)};
  file.read(rows.values.data(), kHeader + 4 * std::ssize(ids), 4 * std::ssize(rows.values));
  return checked_part(std::move(rows), {.width = static_cast<int32_t>(width)}, file.path());
}

/// Weights come in too many forms to tell: ONNX's external data has no mark at all.
bool holds_other_data(const std::string& path) {
  std::error_code absent;
  if (std::filesystem::file_size(path, absent) == 0 || absent) return false;
  try {
    const auto file = std::make_shared<File>(path);
    if (begins_with(*file, "PLEO")) return false;
    Container probe;
    read_safetensors(file, probe);
    return !probe.metadata[kOverlayKey];
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

Overlay load_overlay(const std::string& path) {
  const auto file = std::make_shared<File>(path);
  if (begins_with(*file, "PLEO")) return {path, {read_pleo(*file)}};
  Container container;
  container.path = path;
  read_safetensors(file, container);
  if (!container.metadata[kOverlayKey]) {
    bad_checkpoint("{}: this is no overlay: its metadata lacks {}", path, kOverlayKey);
  }
  const Json header = Json::parse(container.metadata[kOverlayKey].text(), path);
  if (const int64_t version = header["version"].integer(1, INT32_MAX); version > kVersion) {
    bad_checkpoint(
        "{}: the overlay has version {}, but this release reads up to {}; update FlashEngram", path,
        version, kVersion);
  }
  Overlay overlay{path};
  for (const Json& entry : header["parts"].items()) {
    overlay.parts.push_back(read_part(container, entry, overlay.parts.size()));
  }
  if (overlay.parts.empty()) bad_checkpoint("{} is empty", header["parts"].where());
  expect_all_taken(container, "");
  return overlay;
}

void save_overlay(const Overlay& overlay, const std::string& path) {
  if (holds_other_data(path)) {
    bad_value("{}: this file is no whole overlay, and may hold weights, so it is not replaced",
              path);
  }
  OutputFile file(path, true);
  SafetensorsWriter writer(file);
  JsonObject header;
  header.set("version", kVersion);
  for (size_t i = 0; i < overlay.parts.size(); ++i) {
    const auto& [rows, target] = overlay.parts[i];
    const int64_t count = std::ssize(rows->ids);
    writer.declare(fmt::format("overlay.{}.row_ids", i), DType::kI64, {count});
    writer.declare(fmt::format("overlay.{}.values", i), DType::kF32, {count, target.width});
    header.append("parts", JsonObject()
                               .set("mode", rows->replaces ? "replace" : "add")
                               .set("checksum", checksum_of(*rows))
                               .set("layer", target.layer)
                               .set("table_rows", target.rows)
                               .set("width", target.width)
                               .set("multipliers", target.multipliers)
                               .set("head_sizes", target.head_sizes));
  }
  writer.begin(JsonObject().set(kOverlayKey, header.dump()));
  for (size_t i = 0; i < overlay.parts.size(); ++i) {
    const auto write = [&](const char* leaf, const void* data) {
      const std::string name = fmt::format("overlay.{}.{}", i, leaf);
      writer.write(name, 0, data, writer.bytes_of(name));
    };
    write("row_ids", overlay.parts[i].rows->ids.data());
    write("values", overlay.parts[i].rows->values.data());
  }
  file.commit();
}

Overlay read_own_overlay(const Container& container, const std::string& stem, int32_t width) {
  Overlay overlay{container.path};
  for (const auto& [ids, values] : kOwnOverlayNames) {
    if (!container.has(stem + ids) && !container.has(stem + values)) continue;
    const StoredTensor named = container.get(stem + ids);
    overlay.parts.push_back(checked_part(read_rows(named, container.get(stem + values), width),
                                         {.width = width}, named.where()));
  }
  return overlay;
}

}  // namespace engram
