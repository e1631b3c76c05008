// Every format of the registry with many values of its parameters. A new format is among them.
#pragma once

#include <random>

#include "formats/encoding.hpp"
#include "formats/registry.hpp"

namespace engram {

/// The trellis codes, whose constants are random.
inline std::vector<RowFormat> trellis_formats_of_width(int32_t width) {
  static std::vector<StoredMatrix> kept;
  std::mt19937 random(width);
  const auto add = [&](const RowFormat& format, DType dtype, const Shape& shape) {
    std::vector<uint8_t> values(bytes_of(dtype, shape.elements()));
    for (int64_t i = 0; i < shape.elements(); ++i) {
      store_float(dtype, values.data(), i, std::normal_distribution<float>()(random));
    }
    int64_t offsets[] = {0, 300, 700};
    const auto constants = std::make_shared<FormatConstants>();
    constants->tensors = {Tensor::dense({values.data()}, dtype, shape),
                          Tensor::dense({offsets}, DType::kI64, {3})};
    set_constants(kept.emplace_back(StoredMatrix{format}), constants, "a sample");
    return kept.back().format;
  };
  std::vector<RowFormat> formats;
  for (int32_t bits = 1; bits <= 8; ++bits) {
    const RowFormat format{Encoding::kExl3, width, 0, bits};
    if (fits_width(format)) formats.push_back(add(format, DType::kF16, {3, width}));
  }
  const RowFormat ngq2{Encoding::kNgq2, width, width, 0, DType::kBf16};
  if (fits_width(ngq2)) formats.push_back(add(ngq2, DType::kF32, {512, 2}));
  return formats;
}

/// Those that serve tables. Of those that have constants, only the ones above.
inline std::vector<RowFormat> table_formats_of_width(int32_t width) {
  std::vector<RowFormat> formats = trellis_formats_of_width(width);
  for (const FormatEntry& entry : all_formats()) {
    if (!entry.serves_tables() || !entry.constant_names.empty()) continue;
    const auto with_bits = [&](int32_t bits) { return RowFormat{entry.encoding, 4096, 0, bits}; };
    const bool has_bits = entry.code_bytes(with_bits(1)) != entry.code_bytes(with_bits(8));
    for (int32_t bits = has_bits ? 1 : 0; bits <= (has_bits ? 8 : 0); ++bits) {
      if (entry.planes == 1) {
        const RowFormat format{entry.encoding, width, 0, bits};
        if (width % entry.width_multiple(format) == 0) formats.push_back(format);
        continue;
      }
      for (const int32_t group : {12, 16, 32, 128}) {
        for (const DType scales :
             {DType::kE8M0, DType::kE4M3, DType::kBf16, DType::kF16, DType::kF32}) {
          if (entry.planes > kBiases && bytes_of(scales) == 1) continue;  // biases are wider
          formats.push_back({entry.encoding, width, group, bits, scales});
        }
      }
    }
  }
  return formats;
}

}  // namespace engram
