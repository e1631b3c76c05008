// Vectors of small codes, and their values. Compiled once for each target.
#if defined(ENGRAM_CPU_CODES_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ENGRAM_CPU_CODES_INL
#undef ENGRAM_CPU_CODES_INL
#else
#define ENGRAM_CPU_CODES_INL
#endif

#include <algorithm>

#include "backends/cpu/simd/vectors-inl.hpp"

#if ENGRAM_FULL_VECTORS
HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {

using Codes = LanesOf<uint32_t>;

HWY_INLINE Floats code_values(Codes codes) {
  return hn::ConvertTo(kFloats, hn::BitCast(kLanesOf<int32_t>, codes));
}

HWY_INLINE Codes load_byte_codes(const uint8_t* from) {
  return hn::PromoteTo(kLanesOf<uint32_t>, load_lanes<uint8_t>(from));
}

/// Replaces each byte of `indices` by that one of the 16 bytes at `table`.
HWY_INLINE Codes look_up_bytes(const void* table, Codes indices) {
  const hn::Repartition<uint8_t, FloatTag> bytes;
  const auto entries = hn::LoadDup128(bytes, static_cast<const uint8_t*>(table));
  return hn::BitCast(kLanesOf<uint32_t>,
                     hn::TableLookupBytes(entries, hn::BitCast(bytes, indices)));
}

/// A little-endian stream of codes of up to 8 bits.
class CodeStream {
 public:
  static constexpr int64_t kWindowBytes = 16;

  /// The stream has at least kWindowBytes.
  CodeStream(const uint8_t* codes, int64_t bytes, int bits)
      : lane_bits_(hn::Iota(kLanesOf<uint32_t>, 0) * splat_bits(bits)),
        codes_(codes),
        last_window_(bytes - kWindowBytes),
        bits_(bits) {}

  /// Near the end the window moves back, so that it stays inside the stream.
  HWY_INLINE Codes from(int64_t i) const {
    const int64_t window = std::min(i * bits_ >> 3, last_window_);
    const Codes first_bit = lane_bits_ + splat_bits(static_cast<uint32_t>(i * bits_ - 8 * window));
    const Codes byte = hn::ShiftRight<3>(first_bit);
    const Codes pair =
        look_up_bytes(codes_ + window, byte + hn::ShiftLeft<8>(byte + splat_bits(1)));
    return (pair >> (first_bit & splat_bits(7))) & splat_bits((1U << bits_) - 1);
  }

 private:
  Codes lane_bits_;
  const uint8_t* codes_;
  int64_t last_window_;
  int bits_;
};

HWY_INLINE Floats e2m1_values(Codes codes) {
  // The two high bytes of each code's float32. Entry 0 is zero, which fills the other bytes.
  static constexpr uint8_t kHigh[] = {0x00, 0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40,
                                      0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
  static constexpr uint8_t kLow[] = {0x00, 0x00, 0x80, 0xC0, 0x00, 0x40, 0x80, 0xC0,
                                     0x00, 0x00, 0x80, 0xC0, 0x00, 0x40, 0x80, 0xC0};
  return hn::BitCast(kFloats, look_up_bytes(kHigh, hn::ShiftLeft<24>(codes)) |
                                  look_up_bytes(kLow, hn::ShiftLeft<16>(codes)));
}

/// A vector of 8-bit codes, in the high bytes.
HWY_INLINE LanesOf<int16_t> load_high_bytes(const uint8_t* from) {
  return hn::ShiftLeft<8>(hn::PromoteTo(kLanesOf<int16_t>, load_lanes<uint8_t>(from)));
}

HWY_INLINE Floats load_e4m3(const uint8_t* from) {
  const Floats values = from_e4m3_over_256(load_high_bytes(from)) * splat(256.0F);
  return hn::IfThenElse(hn::Abs(values) == splat(480.0F), splat(bit_cast<float>(kNanBits)), values);
}

}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
