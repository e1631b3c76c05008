// How the rows of a table or a projection are stored. Nearly every file includes this one, and it
// names no format: those are in encodings/, and registry.hpp has what is known of each.
#pragma once

#include <cmath>
#include <string>

#include "base/numbers.hpp"

namespace engram {

/// Which of the registry's formats. encoding.hpp has the names.
enum class Encoding : int32_t;

struct RowFormat {
  Encoding encoding{};              // float32
  int32_t width = 0;                // elements in a row
  int32_t group = 0;                // elements that have one entry of the scale plane
  int32_t bits = 0;                 // of a code, where the encoding leaves a choice
  DType scale_type = DType::kNone;  // of the scale and bias planes
  float scale = 1.0F;               // of the whole tensor, applied last

  // What all rows decode with, such as a codebook, in the memory of the device that decodes them.
  // Most encodings have none.
  Address constants;
  int64_t constant_bytes = 0;
};

/// A row's bytes lie in up to three arrays, at any alignment.
enum Plane : int { kCodes, kScales, kBiases, kPlanes };

template <class Byte>
struct RowPlanes {
  Byte* plane[kPlanes];
  int64_t id;  // the row's number in its whole matrix
};

using RowBytes = RowPlanes<const uint8_t>;
using WritableRow = RowPlanes<uint8_t>;

/// Writes a whole row as float32, and reads no byte outside the row. All decoders of a format give
/// the same bits, and a kernel rounds those once to its output type.
using RowDecoder = void (*)(const RowFormat& format, const RowBytes& row, float* out);

/// "bf16", "fp8", "nvfp4", "affine4", "q4_0", ...
std::string name_of(const RowFormat& format);

/// The bytes that one row has in a plane; 0 if the format does not use it.
int64_t plane_bytes(const RowFormat& format, int plane);
int64_t row_bytes(const RowFormat& format);

/// The scale or the bias of element i.
ENGRAM_HD float group_entry(const RowFormat& f, const RowBytes& row, Plane plane, int i) {
  return load_float(f.scale_type, row.plane[plane], i / f.group);
}

}  // namespace engram
