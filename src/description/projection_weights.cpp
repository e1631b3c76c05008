#include "description/projection_weights.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.hpp"
#include "base/threads.hpp"
#include "description/fp8_codes.hpp"
#include "formats/encoding.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

constexpr float kSmallestScale = 0x1p-100F;
constexpr float kLargestScale = 0x1p100F;
constexpr float kLargestWeight = 0x1p100F;

struct StoredRow {
  const RowFormat& format;
  RowBytes bytes;
};

StoredRow stored_row(const MixerDescription& mixer, int64_t output) {
  const StoredMatrix* part = mixer.projection.data();
  for (; output >= part->rows; ++part) output -= part->rows;
  return {part->format, part->row(output)};
}

bool is_fp8(const RowFormat& format) {
  return format.encoding == Encoding::kFp8 || format.encoding == Encoding::kFp8Blocks;
}

/// The type of a format that is a plain array of 16-bit numbers; or kNone.
DType half_type_of(const RowFormat& format) {
  if (format.scale != 1.0F) return DType::kNone;
  if (format.encoding == Encoding::kBf16) return DType::kBf16;
  return format.encoding == Encoding::kF16 ? DType::kF16 : DType::kNone;
}

/// For a row of FP8, with or without blocks.
float scale_at(const RowFormat& format, const RowBytes& row, int64_t input) {
  if (format.encoding == Encoding::kFp8) return format.scale;
  return group_entry(format, row, kScales, static_cast<int>(input)) * format.scale;
}

/// Calls body(first, codes, scale) for each run of an FP8 row's inputs that share a scale.
template <class Body>
void for_each_group(const RowFormat& format, const RowBytes& row, const Body& body) {
  const int64_t group = format.encoding == Encoding::kFp8 ? format.width : format.group;
  for (int64_t i = 0; i < format.width; i += group) {
    const size_t count = std::min(group, format.width - i);
    body(i, std::span(row.plane[kCodes] + i, count), scale_at(format, row, i));
  }
}

/// The aligned outputs that share the scales of stored FP8; 0 if all do.
int64_t scale_rows(const MixerDescription& mixer) {
  int64_t rows = 0;
  int64_t first = 0;
  for (const StoredMatrix& part : mixer.projection) {
    rows = std::gcd(rows, first);
    if (part.format.encoding == Encoding::kFp8Blocks) {
      // Blocks start anew in each shard.
      rows = std::gcd(rows, part.shards.size() > 1 ? 1 : part.rows_per_scale);
    }
    first += part.rows;
  }
  return rows;
}

bool is_exponent_scale(float scale) {
  int exponent = 0;
  return scale >= kSmallestScale && scale <= kLargestScale && std::frexp(scale, &exponent) == 0.5F;
}

/// For FP8 with one scale in each of the support's tiles.
bool has_exponent_scales(const StoredMatrix& part, const Fp8Support& support) {
  const RowFormat& format = part.format;
  for (int64_t r = 0; r < part.rows; ++r) {
    const RowBytes row = part.row(r);
    for (int64_t i = 0; r % support.tile_rows == 0 && i < format.width; i += support.tile_columns) {
      if (!is_exponent_scale(scale_at(format, row, i))) return false;
    }
    for (const int nan : {0x7F, 0xFF}) {
      if (memchr(row.plane[kCodes], nan, format.width) != nullptr) return false;
    }
  }
  return true;
}

/// Compared as bits, in which a NaN is larger than any number.
float largest_magnitude_of(const std::vector<float>& values) {
  int32_t largest = 0;
  for (const float x : values) largest = std::max(largest, bit_cast<int32_t>(x) & INT32_MAX);
  return bit_cast<float>(largest);
}

}  // namespace

bool keeps_fp8(const MixerDescription& mixer, bool quantize, const Fp8Support& support) {
  if (support.whole_tiles && (mixer.shape.projected_width() % support.tile_rows != 0 ||
                              mixer.shape.embed_width() % support.tile_columns != 0)) {
    return false;
  }
  if (quantize) return true;
  if (!std::ranges::all_of(mixer.projection, is_fp8, &StoredMatrix::format) ||
      scale_rows(mixer) % support.tile_rows != 0 ||
      scale_columns(mixer, false) % support.tile_columns != 0) {
    return false;
  }
  return !support.exponent_scales ||
         std::ranges::all_of(mixer.projection, [&](const StoredMatrix& part) {
           return has_exponent_scales(part, support);
         });
}

int64_t scale_columns(const MixerDescription& mixer, bool quantize) {
  if (quantize) return 0;
  int64_t columns = 0;
  for (const StoredMatrix& part : mixer.projection) {
    const RowFormat& format = part.format;
    if (format.encoding == Encoding::kFp8Blocks && format.group < format.width) {
      columns = std::gcd(columns, format.group);
    }
  }
  return columns;
}

DType stored_half_type(const MixerDescription& mixer) {
  const DType type = half_type_of(mixer.projection.front().format);
  const auto has_type = [&](const StoredMatrix& part) { return half_type_of(part.format) == type; };
  return std::ranges::all_of(mixer.projection, has_type) ? type : DType::kNone;
}

int64_t projection_bytes(const MixerDescription& mixer, DType dtype) {
  const bool fp8 = keeps_fp8(mixer, false, {.tile_rows = 32, .tile_columns = 32});
  return bytes_of(fp8 ? DType::kE4M3 : dtype,
                  mixer.shape.projected_width() * mixer.shape.embed_width());
}

ProjectionWeights::ProjectionWeights(const MixerDescription& mixer, bool quantize, int threads,
                                     std::function<RowDecoder(Encoding)> decoder_of)
    : mixer_(mixer), decoder_of_(std::move(decoder_of)) {
  if (!decoder_of_) decoder_of_ = [](Encoding encoding) { return entry_of(encoding).decode; };
  if (quantize) matrix_scale_ = fp8_scale_for(largest_weight(threads));
}

std::vector<float> ProjectionWeights::stored_values(int64_t output) const {
  const auto [format, bytes] = stored_row(mixer_, output);
  std::vector<float> values(format.width);
  if (!is_fp8(format)) {
    decoder_of_(format.encoding)(format, bytes, values.data());
    return values;
  }
  for_each_group(format, bytes, [&](int64_t i, auto codes, float scale) {
    for (const uint8_t code : codes) values[i++] = to_float(E4M3{code}) * scale;
  });
  return values;
}

float ProjectionWeights::largest_in_row(int64_t output) const {
  const auto [format, bytes] = stored_row(mixer_, output);
  if (!is_fp8(format)) return largest_magnitude_of(stored_values(output));
  std::vector<float> of_group;
  for_each_group(format, bytes, [&](int64_t /*first*/, auto codes, float scale) {
    of_group.push_back(largest_fp8_magnitude(codes) * scale);
  });
  return largest_magnitude_of(of_group);
}

std::vector<float> ProjectionWeights::largest_in_rows(int threads) const {
  std::vector<float> of_row(mixer_.shape.projected_width());
  parallel_ranges(threads, std::ssize(of_row), 16, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) of_row[r] = largest_in_row(r);
  });
  return of_row;
}

float ProjectionWeights::largest_weight(int threads) const {
  const std::vector<float> of_row = largest_in_rows(threads);
  const auto fits = [](float x) { return std::abs(x) <= kLargestWeight; };
  const int64_t row = std::ranges::find_if_not(of_row, fits) - of_row.begin();
  if (row == std::ssize(of_row)) return largest_magnitude_of(of_row);

  const std::vector<float> values = stored_values(row);
  const auto weight = std::ranges::find_if_not(values, fits);
  const int64_t keys = mixer_.shape.channels();
  bad_value(
      "projection: 'fp8' needs finite weights of at most 2^100, but the {} projection has {} in "
      "row {}, column {}",
      row < keys ? "key" : "value", *weight, row < keys ? row : row - keys,
      weight - values.begin());
}

void ProjectionWeights::read_values(int64_t output, DType dtype, void* out) const {
  const auto [format, bytes] = stored_row(mixer_, output);
  if (matrix_scale_ != 0) {
    std::vector<uint8_t> codes(format.width);
    read_codes(output, codes.data());
    const RowFormat quantized{
        .encoding = Encoding::kFp8, .width = format.width, .scale = matrix_scale_};
    decode_row(quantized, {{codes.data()}}, dtype, out);
  } else if (dtype == half_type_of(format)) {
    memcpy(out, bytes.plane[kCodes], bytes_of(dtype, format.width));
  } else if (dtype == DType::kF32) {
    decoder_of_(format.encoding)(format, bytes, static_cast<float*>(out));
  } else {
    decode_row(format, bytes, dtype, out);
  }
}

void ProjectionWeights::read_codes(int64_t output, uint8_t* codes) const {
  const auto [format, bytes] = stored_row(mixer_, output);
  if (matrix_scale_ == 0) {
    memcpy(codes, bytes.plane[kCodes], format.width);
    return;
  }
  const float inverse = 1 / matrix_scale_;
  if (is_fp8(format)) {
    return for_each_group(format, bytes, [&](int64_t first, auto stored, float scale) {
      rescale_fp8(stored, scale * inverse, codes + first);
    });
  }
  for (const float x : stored_values(output)) *codes++ = from_float<E4M3>(x * inverse).bits;
}

void ProjectionWeights::read_scales(int64_t output, int64_t step, float* scales) const {
  const auto [format, bytes] = stored_row(mixer_, output);
  for (int64_t i = 0; i < format.width; i += step) {
    *scales++ = matrix_scale_ != 0 ? matrix_scale_ : scale_at(format, bytes, i);
  }
}

}  // namespace engram
