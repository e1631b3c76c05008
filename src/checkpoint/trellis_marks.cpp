#include "checkpoint/trellis_marks.hpp"

#include "base/error.hpp"
#include "formats/encoding.hpp"

namespace engram {
namespace {

void expect_text(const Json& found, const char* wanted) {
  if (found.text() == wanted) return;
  bad_checkpoint("{} is '{:.40}', but only '{}' is supported", found.where(), found.text(), wanted);
}

void expect_exl3(const Container& container, const std::string& prefix, const StoredTensor& codes) {
  const Json& metadata = container.metadata;
  if (metadata["format"].text_or("") != kExl3Format) {
    bad_checkpoint(
        "{} is a trellis, which is read only from a file of its own whose metadata has the format "
        "'{}'",
        codes.where(), kExl3Format);
  }
  expect_text(metadata["version"], "1");
  expect_text(metadata["codebook"], "mul1");
  const auto number = [&](const char* key, int64_t most) {
    return Json::parse(metadata[key].text(), metadata[key].where()).integer(1, most);
  };
  const int64_t bits = number("K", 8);
  const int64_t width = metadata["row_dim"] ? number("row_dim", INT32_MAX) : 160;
  if (codes.shape.rank() != 2 || 16 * (codes.shape[1] - 1) != bits * width) {
    bad_checkpoint("{} has the shape {}, but the metadata gives rows of {} codes of {} bits",
                   codes.where(), codes.shape.text(), width, bits);
  }
  // These concern the hash alone.
  container.find(prefix + kExl3Multipliers);
  container.find(prefix + kExl3Sizes);
}

void expect_ngq2(const Container& container) {
  const Json stated = container.config["quantization_config"];
  if (stated["quant_method"].text_or("") != "ngq2") return;
  for (const auto& [key, wanted] : {std::pair{"version", 1}, {"L", 16}, {"K", 2}, {"V", 2}}) {
    if (!stated[key] || stated[key].integer() == wanted) continue;
    bad_checkpoint("{} is {}, but only {} is supported", stated[key].where(), stated[key].integer(),
                   wanted);
  }
  if (stated["code"]) expect_text(stated["code"], "qtip_hyb_trellis");
  if (stated["granularity"]) expect_text(stated["granularity"], "row");
}

}  // namespace

void expect_known_trellis(const Container& container, const std::string& prefix,
                          const MatrixParts& parts) {
  if (parts.named == Encoding::kExl3) expect_exl3(container, prefix, parts.codes);
  if (parts.named == Encoding::kNgq2) expect_ngq2(container);
}

}  // namespace engram
