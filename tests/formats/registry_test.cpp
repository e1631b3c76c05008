// What the rest of the library assumes of every format.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "samples.hpp"

namespace engram {
namespace {

constexpr int32_t kWidth = 256;

std::vector<float> decode_filled(const RowFormat& format, uint8_t byte) {
  const std::vector<uint8_t> bytes(row_bytes(format), byte);
  std::vector<float> values(format.width);
  entry_of(format.encoding)
      .decode(format, {{bytes.data(), bytes.data(), bytes.data()}}, values.data());
  return values;
}

TEST(Registry, BytesOfOnesAreNanAndBytesOfZerosAreZeros) {
  const std::vector<RowFormat> formats = table_formats_of_width(kWidth);
  ASSERT_GE(formats.size(), 14U);
  for (const RowFormat& format : formats) {
    EXPECT_TRUE(std::ranges::all_of(decode_filled(format, 0xFF), [](float x) {
      return std::isnan(x);
    })) << name_of(format);
    if (entry_of(format.encoding).needs_ids) continue;
    EXPECT_EQ(decode_filled(format, 0), std::vector<float>(kWidth)) << name_of(format);
  }
}

TEST(Registry, NoTwoFormatsClaimTheSameTensors) {
  std::vector<std::optional<DType>> planes = {std::nullopt};
  for (int type = 1; type <= static_cast<int>(DType::kE2M1); ++type)
    planes.emplace_back(DType(type));
  int claimed = 0;
  for (const auto& codes : std::span(planes).subspan(1)) {
    for (const auto& scales : planes) {
      for (const auto& biases : {std::optional<DType>(), scales}) {
        for (int bits = 1; bits <= 32; ++bits) {
          const StoredTypes types{kWidth, *codes, int64_t{kWidth} * bits, scales, biases};
          const auto claims = std::ranges::count_if(all_formats(), [&](const FormatEntry& entry) {
            RowFormat format{entry.encoding, kWidth};
            return !entry.has_own_names() && entry.recognise(types, format);
          });
          ASSERT_LE(claims, 1) << name_of(*codes) << ", " << bits << " bits";
          claimed += static_cast<int>(claims);
        }
      }
    }
  }
  EXPECT_GT(claimed, 0);
}

TEST(Registry, NoTwoFormatsHaveOneGgufNumberOrOneTableType) {
  std::set<uint32_t> numbers;
  for (const FormatEntry& entry : all_formats()) {
    EXPECT_TRUE(entry.gguf.name == nullptr || numbers.insert(entry.gguf.number).second)
        << entry.gguf.name;
    for (const auto& [group, bits, scale_type] : entry.variants) {
      const std::string name = name_of(RowFormat{entry.encoding, kWidth, group, bits, scale_type});
      const RowFormat found = format_named(name, kWidth);
      EXPECT_EQ(std::tie(found.encoding, found.group, found.bits, found.scale_type),
                std::tie(entry.encoding, group, bits, scale_type))
          << name;
    }
  }
}

// A code may spend half of its bits on the range, as floating point does on the exponent.
TEST(Registry, EveryEncoderKeepsWhatItsBitsAllow) {
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  std::vector<float> values(kWidth);
  for (float& value : values) value = std::normal_distribution<float>(0, 0.02F)(random);
  for (const FormatEntry& entry : all_formats()) {
    if (entry.encode == nullptr) continue;
    for (const auto& [group, bits, scale_type] : entry.variants) {
      RowFormat format{entry.encoding, kWidth, group, bits, scale_type};
      fit_tensor_scale(format, std::abs(std::ranges::max(values, {}, fabsf)));
      std::array<std::vector<uint8_t>, kPlanes> planes;
      for (int p = 0; p < kPlanes; ++p) planes[p].resize(plane_bytes(format, p));
      entry.encode(format, values.data(), {{planes[0].data(), planes[1].data(), planes[2].data()}});
      std::vector<float> found(kWidth);
      entry.decode(format, {{planes[0].data(), planes[1].data(), planes[2].data()}}, found.data());
      double lost = 0;
      double total = 0;
      for (int i = 0; i < kWidth; ++i) {
        lost += std::pow(found[i] - values[i], 2);
        total += std::pow(values[i], 2);
      }
      const double code_bits = 8.0 * plane_bytes(format, kCodes) / kWidth;
      EXPECT_LT(std::sqrt(lost / total), std::exp2(-code_bits / 2)) << name_of(format);
    }
  }
}

}  // namespace
}  // namespace engram
