#include "checkpoint/write/exl3_file.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/families/qwen.hpp"

namespace engram {

void expect_exl3_source(const TableDescription& source, const std::string& target) {
  if (source.hash.offsets.empty()) {
    bad_value(
        "{}: this name is for exllamav3's file, which holds the hash's constants too, but the "
        "source does not tell them; give its model's folder",
        target);
  }
  if (source.family == kQwenFamily && std::ranges::is_sorted(source.hash.offsets)) return;
  bad_value(
      "{}: this name is for exllamav3's file, which holds a table of the family {} whose heads are "
      "in order, but the source's family is {}",
      target, kQwenFamily, source.family);
}

std::string lay_out_exl3_file(const TableDescription& source, const StoredMatrix& table,
                              SafetensorsWriter& writer) {
  const RowFormat& format = table.format;
  const HashDescription& hash = source.hash;
  const Tensor& offsets = table.constants->tensors[1];
  if (format.scale != 1) {
    bad_value(
        "{}: the table's values need a scale of {} beside float16's range, and this file has no "
        "place for one",
        kExl3File, format.scale);
  }
  if (!std::ranges::equal(std::span(offsets.data.as<int64_t>(), offsets.elements()),
                          hash.offsets)) {
    bad_value("{}: the table's biases are not for the hash's heads; name a table_type", kExl3File);
  }
  // exllamav3 looks for this prefix, whichever the source has.
  const std::string stem =
      fmt::format("model.language_model.layers.{}.ple.ple_embedding.ngram_embedding", source.layer);
  writer.add_constants(stem, table);
  writer.add(stem + '.' + kExl3Sizes, DType::kI64, {hash.heads()}, hash.sizes.data());
  writer.add(stem + '.' + kExl3Multipliers, DType::kI64, {hash.order()}, hash.multipliers.data());
  constexpr const char* kOwnNames[kPlanes] = {};
  std::string rows = writer.declare(stem, kOwnNames, format, table.rows)[kCodes];
  writer.lay_out(JsonObject()
                     .set("format", kExl3Format)
                     .set("version", "1")
                     .set("codebook", "mul1")
                     .set("K", std::to_string(format.bits))
                     .set("row_dim", std::to_string(format.width))
                     .set("rows", std::to_string(table.rows))
                     .set("shard_rows", std::to_string(table.rows)));
  return rows;
}

}  // namespace engram
