// Every format of the registry with many values of its parameters. A new format is among them.
#pragma once

#include "formats/registry.hpp"

namespace engram {

/// Those that serve tables, but for any that has constants, which only its own test can make.
inline std::vector<RowFormat> table_formats_of_width(int32_t width) {
  std::vector<RowFormat> formats;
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
