// The width of a matrix that no family describes. Packed words do not tell it by themselves.
#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/matrix.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

constexpr int64_t kMaxWidth = 1 << 20;

/// What MLX's config says of a module. Its readers add and drop the names of outer modules.
Json quantization_of(const Container& container, const std::string& prefix) {
  const Json all = container.config["quantization"];
  if (!all || all.is_text()) return {};
  Json found = all;
  all.for_each([&](const std::string& key, const Json& entry) {
    const std::string module = '.' + key + '.';
    const bool alike = ('.' + prefix).ends_with(module) || module.ends_with('.' + prefix);
    if (key + '.' == prefix || (alike && !all[prefix.substr(0, prefix.size() - 1)])) found = entry;
  });
  return found;
}

/// A table in a file of its own has other bits than the config's. Metadata is always text.
int64_t bits_by_metadata(const Container& container) {
  const Json bits = container.metadata["ngram_bits"].or_else(container.metadata["bits"]);
  return bits.is_text() ? Json::parse(bits.text(), bits.where()).integer(1, 8) : 0;
}

/// A group has bits × elements = `group_bits`, which 4 × 64 and 8 × 32 share.
int64_t affine_bits(const Container& container, const std::string& prefix,
                    const StoredTensor& codes, int64_t group_bits) {
  if (const int64_t bits = bits_by_metadata(container)) return bits;
  const Json stated = quantization_of(container, prefix);
  if (stated["bits"] && stated["group_size"]) {
    const int64_t bits = stated["bits"].integer(1, 8);
    if (bits * stated["group_size"].integer(1, kMaxWidth) == group_bits) return bits;
    bad_checkpoint("{} does not fit {}, whose groups have {} bits", stated.where(), codes.where(),
                   group_bits);
  }
  std::vector<int64_t> fitting;
  for (const int64_t bits : {1, 2, 3, 4, 5, 6, 8}) {
    for (const int64_t group : {32, 64, 128}) {
      if (bits * group == group_bits) fitting.push_back(bits);
    }
  }
  if (fitting.size() == 1) return fitting[0];
  bad_checkpoint(
      "{} has groups of {} bits, which does not tell the bits of a code; a config.json beside it "
      "must give quantization.bits and quantization.group_size",
      codes.where(), group_bits);
}

int64_t packed_width(const Container& container, const std::string& prefix,
                     const MatrixParts& parts) {
  const int64_t row_bits = parts.codes.shape[1] * bits_of(parts.codes.dtype);
  const int64_t groups = parts.scales.shape.rank() == 2 ? parts.scales.shape[1] : 1;
  const int64_t group_bits = row_bits / std::max<int64_t>(groups, 1);
  if (parts.biases) return row_bits / affine_bits(container, prefix, parts.codes, group_bits);
  // The floating-point formats fix their groups, and only MXFP8 has 32 bytes in one.
  return row_bits / (group_bits == 256 ? 8 : 4);
}

/// DeepSeek stores its experts' pairs of FP4 codes as int8, with an E8M0 scale for each 16 bytes.
void expect_no_pairs(const MatrixParts& parts) {
  const StoredTensor& scales = parts.scales;
  if (parts.codes.dtype != DType::kI8 || bits_of(scales.dtype) != 8 || scales.shape.rank() != 2 ||
      16 * scales.shape[1] != parts.codes.shape[1]) {
    return;
  }
  bad_checkpoint("{} is int8 with a byte of scale for each 16, and so may be pairs of FP4 codes",
                 parts.codes.where());
}

}  // namespace

int32_t stored_width(const Container& container, const std::string& prefix,
                     const MatrixParts& parts) {
  const StoredTensor& codes = parts.codes;
  int64_t width = 0;
  if (codes.shape.rank() == 2 && codes.shape[0] > 0) {
    expect_no_pairs(parts);
    const bool words = codes.dtype == DType::kU8 || codes.dtype == DType::kU32;
    if (parts.named) {
      const FormatEntry& entry = entry_of(*parts.named);
      width = entry.width_of(codes.shape, entry.constant_names.empty()
                                              ? Shape{}
                                              : parts.constant(entry.constant_names[0]).shape);
    } else {
      width = words ? packed_width(container, prefix, parts) : codes.shape[1];
    }
  }
  if (width < 1 || width > kMaxWidth) {
    bad_checkpoint(
        "{} has the shape {}, but a table must be a matrix with rows of 1 to {} elements",
        codes.where(), codes.shape.text(), kMaxWidth);
  }
  return static_cast<int32_t>(width);
}

}  // namespace engram
