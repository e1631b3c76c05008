#include "backends/cpu/gemm/weights.hpp"

#include <cmath>

#include "backends/cpu/simd/prefetch.hpp"
#include "backends/cpu/table/decode.hpp"
#include "base/error.hpp"
#include "base/threads.hpp"

namespace engram::cpu {
namespace {

bool is_tile_scale(float scale) {
  int exponent = 0;
  return scale >= kSmallestTileScale && scale <= kLargestTileScale &&
         std::frexp(scale, &exponent) == 0.5F;
}

/// For a row of FP8, with or without blocks.
float scale_at(const RowFormat& format, const RowBytes& row, int64_t i) {
  if (format.encoding == Encoding::kFp8) return format.scale;
  return group_entry(format, row, kScales, static_cast<int>(i)) * format.scale;
}

/// Whether the codes can be kept as they are, with one scale for each tile.
bool is_fp8_in_tiles(const StoredMatrix& part) {
  const RowFormat& format = part.format;
  const bool blocks_hold_tiles = format.encoding == Encoding::kFp8Blocks &&
                                 format.group % kStep == 0 && part.rows_per_scale % kPanel == 0;
  if (format.encoding != Encoding::kFp8 && !blocks_hold_tiles) return false;
  if (part.shards.size() != 1) return false;
  for (int64_t r = 0; r < part.rows; ++r) {
    const RowBytes row = part.row(r);
    for (int64_t i = 0; r % kPanel == 0 && i < format.width; i += kStep) {
      if (!is_tile_scale(scale_at(format, row, i))) return false;
    }
    for (const int nan : {0x7F, 0xFF}) {
      if (memchr(row.plane[kCodes], nan, format.width) != nullptr) return false;
    }
  }
  return true;
}

bool stays_fp8(const MixerDescription& description) {
  return description.shape.width % kPanel == 0 &&
         std::ranges::all_of(description.projection, [](const StoredMatrix& part) {
           return part.rows % kPanel == 0 && is_fp8_in_tiles(part);
         });
}

/// Turns kPanel rows of kStep elements, which make kUnits of Unit, into a tile.
template <class Unit, int64_t kUnits>
void transpose(const uint8_t* rows, int64_t stride, uint8_t* tile) {
  for (int64_t r = 0; r < kPanel; ++r) {
    for (int64_t u = 0; u < kUnits; ++u) {
      store(tile + (u * kPanel + r) * sizeof(Unit),
            load<Unit>(rows + r * stride + u * sizeof(Unit)));
    }
  }
}

}  // namespace

WeightChoice choose_weights(const MixerSetup& setup) {
  if (stays_fp8(setup.description)) return {DType::kE4M3, true};
  if (setup.fp8_projection) return {DType::kE4M3, false};
  const auto all_are = [&](Encoding encoding) {
    return std::ranges::all_of(setup.description.projection, [&](const StoredMatrix& part) {
      return part.format.encoding == encoding && part.format.scale == 1.0F;
    });
  };
  if (all_are(Encoding::kBf16)) return {DType::kBf16, true};
  if (all_are(Encoding::kF16) && setup.constants.dtype != DType::kBf16) return {DType::kF16, true};
  return {setup.constants.dtype, false};
}

/// Fills one panel at a time.
class PackedWeights::Packer {
 public:
  Packer(Isa isa, const MixerDescription& description, PackedWeights& target)
      : isa_(isa),
        description_(description),
        target_(target),
        type_(target.choice_.type),
        length_(target.steps_ * kStep),
        stride_(bytes_of(type_, length_) + kCacheLine),
        floats_(kPanel * length_),
        rows_(kPanel * stride_),
        scales_(target.steps_, 1.0F) {}

  void pack(int64_t panel) {
    const int64_t width = description_.shape.width;
    const int64_t padded_width = round_up(width, kBlock);
    const int64_t first = panel * kPanel % padded_width;
    const int64_t count = clamp(width - first, 0, kPanel);
    for (int64_t r = 0; r < count; ++r)
      read_row(panel * kPanel / padded_width * width + first + r, r);
    if (type_ == DType::kE4M3 && !target_.choice_.as_stored) quantize(count);
    std::fill(rows_.begin() + count * stride_, rows_.end(), 0);
    for (int64_t step = 0; step < target_.steps_; ++step) write_tile(panel, step);
  }

 private:
  void read_row(int64_t output, int64_t r) {
    const StoredMatrix* part = description_.projection.data();
    for (; output >= part->rows; ++part) output -= part->rows;
    const RowFormat& format = part->format;
    const RowBytes row = part->row(output);
    if (target_.choice_.as_stored) {
      memcpy(&rows_[r * stride_], row.plane[kCodes], plane_bytes(format, kCodes));
      for (int64_t step = 0; type_ == DType::kE4M3 && r == 0 && step < target_.steps_; ++step) {
        scales_[step] = scale_at(format, row, step * kStep);
      }
      return;
    }
    row_decoder(isa_, format.encoding)(format, row, &floats_[r * length_]);
    if (type_ == DType::kE4M3) return;
    converter(isa_, DType::kF32, type_)(&floats_[r * length_], length_, &rows_[r * stride_]);
  }

  void quantize(int64_t count) {
    for (int64_t step = 0; step < target_.steps_; ++step) {
      const auto for_each_weight = [&](const auto& body) {
        for (int64_t r = 0; r < count; ++r) {
          for (int64_t i = step * kStep; i < (step + 1) * kStep; ++i) {
            body(floats_[r * length_ + i], rows_[r * stride_ + i]);
          }
        }
      };
      uint32_t largest = 0;  // as bits, in which a NaN is larger than any number
      for_each_weight([&](float weight, uint8_t /*code*/) {
        largest = std::max(largest, bit_cast<uint32_t>(std::abs(weight)));
      });
      if (largest > bit_cast<uint32_t>(kLargestTileScale)) {
        bad_value("projection: 'fp8' cannot hold a weight of {}", bit_cast<float>(largest));
      }
      const float needed = std::max(bit_cast<float>(largest) / 448.0F, kSmallestTileScale);
      scales_[step] = std::exp2(std::ceil(std::log2(needed)));
      const float inverse = 1.0F / scales_[step];
      for_each_weight(
          [&](float weight, uint8_t& code) { code = from_float<E4M3>(weight * inverse).bits; });
    }
  }

  void write_tile(int64_t panel, int64_t step) {
    const int64_t index = panel * target_.steps_ + step;
    const uint8_t* rows = &rows_[bytes_of(type_, step * kStep)];
    uint8_t* tile =
        address_of(target_.tiles_).as<uint8_t>() + bytes_of(type_, index * kTileElements);
    switch (type_) {
      case DType::kBf16: return transpose<uint32_t, kStep / 2>(rows, stride_, tile);
      case DType::kF16: return transpose<uint16_t, kStep>(rows, stride_, tile);
      case DType::kE4M3:
        target_.scales_[index] = scales_[step];
        return transpose<uint16_t, kStep / 2>(rows, stride_, tile);
      default: return transpose<uint32_t, kStep>(rows, stride_, tile);
    }
  }

  Isa isa_;
  const MixerDescription& description_;
  PackedWeights& target_;
  DType type_;
  int64_t length_;             // of a row in whole steps; what is past the real row stays zero
  int64_t stride_;             // padded, so that a tile's rows do not share cache sets
  std::vector<float> floats_;  // [kPanel, length_]
  std::vector<uint8_t> rows_;  // [kPanel, stride_]: rows of type_
  std::vector<float> scales_;  // [steps]
};

PackedWeights::PackedWeights(Isa isa, const MixerSetup& setup, WeightChoice choice)
    : choice_(choice), steps_(ceil_div(setup.constants.shape.embed_width(), kStep)) {
  const LayerShape& shape = setup.constants.shape;
  const int64_t panels = (shape.streams + 1) * round_up(shape.width, kBlock) / kPanel;
  tiles_ = allocate_host(bytes_of(choice.type, panels * steps_ * kTileElements));
  if (choice.type == DType::kE4M3) scales_.resize(panels * steps_);
  parallel_ranges(setup.threads, panels, 16, [&](int64_t begin, int64_t end) {
    Packer packer(isa, setup.description, *this);
    for (int64_t panel = begin; panel < end; ++panel) packer.pack(panel);
  });
}

BlockProduct PackedWeights::product_of(int64_t first_panel, int64_t panels) const {
  const int64_t tile = first_panel * steps_;
  return {address_of(tiles_).as<uint8_t>() + bytes_of(choice_.type, tile * kTileElements),
          scales_.empty() ? nullptr : &scales_[tile], choice_.type, steps_, panels};
}

}  // namespace engram::cpu
