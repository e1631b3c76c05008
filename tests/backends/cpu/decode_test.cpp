#include "backends/cpu/table/decode.hpp"

#include <numeric>

#include "../../formats/samples.hpp"
#include "support.hpp"

namespace engram::cpu {
namespace {

class Decode : public IsaTest {
 protected:
  std::vector<float> converted(const Guarded& from, DType from_type, DType to_type) {
    const int64_t count = from.size() / bytes_of(from_type);
    const Guarded to(bytes_of(to_type, count));
    converter(GetParam(), from_type, to_type)(from.data(), count, to.data());
    return to.floats(to_type);
  }
};

// Random bytes bring NaNs, infinities and subnormals among the codes and the scales.
TEST_P(Decode, EveryFormatEqualsItsScalarDecoderAndStaysInsideTheRow) {
  for (const int32_t width : {1, 7, 32, 45, 46, 112, 160, 333, 4096}) {
    for (RowFormat format : table_formats_of_width(width)) {
      format.scale = between(0, 1) == 0 ? 1.0F : 0.37F;
      std::array<Guarded, kPlanes> planes;
      RowBytes row{.id = between(0, 1000)};
      for (int p = 0; p < kPlanes; ++p) {
        planes[p] = random_bytes(plane_bytes(format, p));
        row.plane[p] = planes[p].data();
      }
      const Guarded found(bytes_of(DType::kF32, width));
      std::vector<float> expected(width);
      row_decoder(GetParam(), format.encoding)(format, row, found.address().as<float>());
      decode_row(format, row, DType::kF32, expected.data());
      ASSERT_TRUE(identical(found.floats(DType::kF32), expected))
          << name_of(format) << ", width " << width << ", group " << format.group;
    }
  }
}

TEST_P(Decode, EverySixteenBitCodeWidensExactly) {
  std::vector<uint16_t> codes(65536 + 3);
  std::iota(codes.begin(), codes.end(), 0);
  const Guarded array(codes);
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    EXPECT_TRUE(identical(converted(array, dtype, DType::kF32), array.floats(dtype)));
  }
}

TEST_P(Decode, NarrowingRoundsTiesAndTheirNeighboursAsTheScalarCodeDoes) {
  std::vector<uint32_t> bits;
  for (uint32_t high = 0; high < 65536; ++high) {
    for (const uint32_t low : {0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0xFFFF}) {
      bits.push_back(high << 16 | low);
    }
  }
  bits.pop_back();  // for a short last vector
  const Guarded array(bits);
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    const Guarded expected(bytes_of(dtype, std::ssize(bits)));
    for (int64_t i = 0; i < std::ssize(bits); ++i) {
      store_float(dtype, expected.data(), i, bit_cast<float>(bits[i]));
    }
    EXPECT_TRUE(identical(converted(array, DType::kF32, dtype), expected.floats(dtype)));
  }
}

ENGRAM_FOR_EVERY_ISA(Decode);

}  // namespace
}  // namespace engram::cpu
