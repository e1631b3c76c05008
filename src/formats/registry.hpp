// The storage formats as data, for the code that reads and writes files and the code that chooses a
// shader. Each entry is made from a format's struct, whose members rows_base-inl.hpp explains.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/tensor.hpp"
#include "formats/gguf_type.hpp"
#include "formats/rows.hpp"

namespace engram {

/// What a checkpoint's tensors tell of a matrix.
struct StoredTypes {
  int32_t width;
  DType codes;
  int64_t row_bits;  // of the codes
  std::optional<DType> scales;
  std::optional<DType> biases;

  /// uint8 and uint32 are only the words that hold a row's stream of codes. These are the bits of
  /// a code, from 1 to 8; or 0 if the codes are no such stream.
  int packed_bits() const;

  /// Whether the stream is of FP4 or FP8 codes. Integers have floating-point scales and biases, and
  /// must not be taken for these if they have lost their biases.
  bool packs_floats() const;
};

/// The parameters of a format that `convert` writes.
struct Variant {
  int32_t group = 0;
  int32_t bits = 0;
  DType scale_type = DType::kNone;
};

struct FormatEntry {
  Encoding encoding;
  std::string (*name)(const RowFormat&);

  int planes;
  int64_t (*code_bytes)(const RowFormat&);
  DType code_type;

  RowDecoder decode;  // the scalar one
  bool needs_ids;
  std::string_view shader;
  const char* unavailable;

  GgufType gguf;
  std::array<const char*, kPlanes> tensor_names;
  int64_t (*width_of)(const Shape&, const Shape&);
  bool (*recognise)(const StoredTypes&, RowFormat&);
  int64_t (*usual_group)(const RowFormat&, DType, int64_t);
  DType (*type_of_scale_bytes)(const RowFormat&, const std::string&);
  std::span<const char* const> constant_names;
  std::vector<uint8_t> (*pack_constants)(const RowFormat&, std::span<const Tensor>,
                                         const std::string&);

  std::span<const Variant> variants;
  int32_t (*width_multiple)(const RowFormat&);
  float (*largest_value)(const RowFormat&);
  void (*encode)(const RowFormat&, const float*, const WritableRow&);

  /// Whether kernels read it as it is stored. Any other is decoded when it is loaded.
  bool serves_tables() const { return !shader.empty(); }
  bool has_own_names() const { return tensor_names[kCodes] != nullptr; }
};

std::span<const FormatEntry> all_formats();
const FormatEntry& entry_of(Encoding encoding);

/// The format, still without its scales' type and group, of tensors that have the usual names; or
/// of those with the names of the `named` encoding.
std::optional<RowFormat> recognise_format(const StoredTypes& types, std::optional<Encoding> named);

/// The formats that `convert` writes, with a tensor scale of 1. Not each fits every width.
std::vector<RowFormat> table_types(int32_t width);
bool fits_width(const RowFormat& format);

/// One of those, by its name. Throws for any other, and unless it fits.
RowFormat format_named(std::string_view name, int32_t width);

/// Whether rows that its encoder writes are of this very format.
bool can_encode(const RowFormat& format);

/// Packs the constants' tensors, and gives them to the matrix. Throws unless they fit its format.
void set_constants(StoredMatrix& matrix, const std::shared_ptr<FormatConstants>& constants,
                   const std::string& where);

/// Whether the format needs a scale of the whole tensor.
inline bool has_tensor_scale(const RowFormat& format) {
  return entry_of(format.encoding).largest_value(format) > 0;
}

/// Sets that so that the largest magnitude in the table gets the largest code.
void fit_tensor_scale(RowFormat& format, float largest);

}  // namespace engram
