#include "formats/registry.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cfloat>

#include "base/error.hpp"
#include "formats/encoding.hpp"
#include "formats/quantize.hpp"

namespace engram {
namespace {

#define ENGRAM_FOR_FILES 1
#include "formats/encodings-inl.hpp"

template <class Traits>
void decode(const RowFormat& format, const RowBytes& row, float* out) {
  if constexpr (requires { Traits::decode_blocks(format, row, out); }) {
    Traits::decode_blocks(format, row, out);
  } else {
    for (int i = 0; i < format.width; ++i) out[i] = formats::decode_element<Traits>(format, row, i);
  }
}

template <Encoding kEncoding>
constexpr FormatEntry entry() {
  using Traits = formats::Rows<kEncoding>;
  GgufType gguf = Traits::kGguf;
  gguf.encoding = kEncoding;
  return {.encoding = kEncoding,
          .name = Traits::name,
          .planes = Traits::kUsedPlanes,
          .code_bytes = Traits::code_bytes,
          .code_type = Traits::kCodeType,
          .decode = decode<Traits>,
          .needs_ids = Traits::kNeedsIds,
          .shader = Traits::kShader,
          .unavailable = Traits::kUnavailable,
          .gguf = gguf,
          .tensor_names = Traits::kTensorNames,
          .width_of = Traits::width_of,
          .recognise = Traits::recognise,
          .usual_group = Traits::usual_group,
          .type_of_scale_bytes = Traits::type_of_scale_bytes,
          .constant_names = Traits::kConstantNames,
          .pack_constants = Traits::pack_constants,
          .variants = Traits::kVariants,
          .width_multiple = Traits::width_multiple,
          .largest_value = Traits::largest_value,
          .encode = Traits::encode};
}

#define ENGRAM_ENTRY(name) entry<Encoding::name>(),
constexpr FormatEntry kEntries[] = {ENGRAM_ENCODINGS(ENGRAM_ENTRY)};

}  // namespace

std::span<const FormatEntry> all_formats() { return kEntries; }

const FormatEntry& entry_of(Encoding encoding) { return kEntries[static_cast<int>(encoding)]; }

std::string name_of(const RowFormat& format) { return entry_of(format.encoding).name(format); }

int64_t plane_bytes(const RowFormat& format, int plane) {
  const FormatEntry& entry = entry_of(format.encoding);
  if (plane == kCodes) return entry.code_bytes(format);
  if (plane >= entry.planes) return 0;
  return bytes_of(format.scale_type, ceil_div(format.width, format.group));
}

int64_t row_bytes(const RowFormat& format) {
  return plane_bytes(format, kCodes) + plane_bytes(format, kScales) + plane_bytes(format, kBiases);
}

int StoredTypes::packed_bits() const {
  const bool words = codes == DType::kU8 || codes == DType::kU32;
  if (!words || width < 1 || row_bits % width != 0 || row_bits / width > 8) return 0;
  return static_cast<int>(row_bits / width);
}

bool StoredTypes::packs_floats() const {
  const bool wide_scales = scales == DType::kF32 || scales == DType::kF16 || scales == DType::kBf16;
  return (packed_bits() == 4 || packed_bits() == 8) && !biases && !wide_scales;
}

std::optional<RowFormat> recognise_format(const StoredTypes& types, std::optional<Encoding> named) {
  for (const FormatEntry& entry : kEntries) {
    if (named ? entry.encoding != named : entry.has_own_names()) continue;
    RowFormat format{entry.encoding, types.width};
    if (entry.recognise(types, format)) return format;
  }
  return {};
}

std::vector<RowFormat> table_types(int32_t width) {
  std::vector<RowFormat> formats;
  for (const FormatEntry& entry : kEntries) {
    for (const auto& [group, bits, scale_type] : entry.variants) {
      formats.push_back({entry.encoding, width, group, bits, scale_type});
    }
  }
  return formats;
}

bool fits_width(const RowFormat& format) {
  return format.width % entry_of(format.encoding).width_multiple(format) == 0;
}

RowFormat format_named(std::string_view name, int32_t width) {
  std::vector<std::string> known;
  for (const RowFormat& format : table_types(width)) {
    if (known.emplace_back(name_of(format)) != name) continue;
    if (fits_width(format)) return format;
    bad_value("table_type: {} needs rows of a multiple of {} elements, but these have {}", name,
              entry_of(format.encoding).width_multiple(format), width);
  }
  std::ranges::sort(known);
  bad_value("table_type: '{}' is unknown; use one of {}", name, fmt::join(known, ", "));
}

bool can_encode(const RowFormat& format) {
  const FormatEntry& entry = entry_of(format.encoding);
  if (entry.encode == nullptr || !fits_width(format)) return false;
  if (has_tensor_scale(format) ? format.scale <= 0 : format.scale != 1) return false;
  const auto is_it = [&](const Variant& v) {
    return v.group == format.group && v.bits == format.bits && v.scale_type == format.scale_type;
  };
  return entry.variants.empty() || std::ranges::any_of(entry.variants, is_it);
}

void set_constants(StoredMatrix& matrix, const std::shared_ptr<FormatConstants>& constants,
                   const std::string& where) {
  RowFormat& format = matrix.format;
  constants->packed = entry_of(format.encoding).pack_constants(format, constants->tensors, where);
  format.constants = {constants->packed.data()};
  format.constant_bytes = std::ssize(constants->packed);
  matrix.constants = constants;
}

void fit_tensor_scale(RowFormat& format, float largest) {
  const float top = entry_of(format.encoding).largest_value(format);
  if (top > 0) format.scale = std::max(largest / top, FLT_MIN);
}

}  // namespace engram
