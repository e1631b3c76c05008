#include "backends/cpu/gemm/weights.hpp"

#include <algorithm>

#include "backends/cpu/simd/prefetch.hpp"
#include "backends/cpu/table/decode.hpp"
#include "base/threads.hpp"

namespace engram::cpu {
namespace {

/// Panels start anew in each key and in the value. Unless those are whole panels, a scale is sure
/// to cover a tile only if it covers all their rows.
Fp8Support fp8_support(const LayerShape& shape) {
  return {.tile_rows = shape.width % kPanel == 0 ? kPanel : shape.width,
          .tile_columns = kStep,
          .exponent_scales = true};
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
  const MixerDescription& mixer = setup.description;
  if (keeps_fp8(mixer, false, fp8_support(mixer.shape))) return {DType::kE4M3};
  if (setup.fp8_projection) return {DType::kE4M3, true};
  const DType dtype = setup.constants.dtype;
  const DType half = stored_half_type(mixer);
  // The kernels of a bfloat16 layer may be those that cannot read float16.
  return {half == DType::kNone || dtype == DType::kBf16 ? dtype : half};
}

/// Fills one panel at a time.
class PackedWeights::Packer {
 public:
  Packer(Isa isa, const MixerDescription& mixer, const ProjectionWeights& weights,
         PackedWeights& target)
      : weights_(weights),
        target_(target),
        width_(mixer.shape.width),
        type_(target.type_),
        length_(target.steps_ * kStep),
        stride_(bytes_of(type_, length_) + kCacheLine),
        rows_(kPanel * stride_) {
    if (type_ == DType::kE4M3 || type_ == stored_half_type(mixer)) return;
    round_ = converter(isa, DType::kF32, type_);
    floats_.resize(length_);
  }

  void pack(int64_t panel) {
    const int64_t padded_width = round_up(width_, kBlock);
    const int64_t first = panel * kPanel % padded_width;
    const int64_t output = panel * kPanel / padded_width * width_ + first;
    const int64_t count = clamp(width_ - first, 0, kPanel);
    for (int64_t r = 0; r < count; ++r) read_row(output + r, &rows_[r * stride_]);
    std::fill(rows_.begin() + count * stride_, rows_.end(), 0);
    for (int64_t step = 0; step < target_.steps_; ++step) write_tile(panel, step);
    if (type_ == DType::kE4M3 && count > 0) {
      weights_.read_scales(output, kStep, &target_.scales_[panel * target_.steps_]);
    }
  }

 private:
  void read_row(int64_t output, uint8_t* row) {
    if (type_ == DType::kE4M3) return weights_.read_codes(output, row);
    if (round_ == nullptr) return weights_.read_values(output, type_, row);
    weights_.read_values(output, DType::kF32, floats_.data());
    round_(floats_.data(), length_, row);
  }

  void write_tile(int64_t panel, int64_t step) {
    const int64_t index = panel * target_.steps_ + step;
    const uint8_t* rows = &rows_[bytes_of(type_, step * kStep)];
    uint8_t* tile =
        address_of(target_.tiles_).as<uint8_t>() + bytes_of(type_, index * kTileElements);
    switch (type_) {
      case DType::kBf16: return transpose<uint32_t, kStep / 2>(rows, stride_, tile);
      case DType::kF16: return transpose<uint16_t, kStep>(rows, stride_, tile);
      case DType::kE4M3: return transpose<uint16_t, kStep / 2>(rows, stride_, tile);
      default: return transpose<uint32_t, kStep>(rows, stride_, tile);
    }
  }

  const ProjectionWeights& weights_;
  PackedWeights& target_;
  int64_t width_;
  DType type_;
  int64_t length_;             // of a row in whole steps; what is past the real row stays zero
  int64_t stride_;             // padded, so that a tile's rows do not share cache sets
  std::vector<uint8_t> rows_;  // [kPanel, stride_]: rows of type_
  Convert round_ = nullptr;    // for weights that go through float32 ...
  std::vector<float> floats_;  // ... in this row
};

PackedWeights::PackedWeights(Isa isa, const MixerSetup& setup, const ProjectionWeights& weights,
                             DType type)
    : type_(type), steps_(ceil_div(setup.constants.shape.embed_width(), kStep)) {
  const LayerShape& shape = setup.constants.shape;
  const int64_t panels = (shape.streams + 1) * round_up(shape.width, kBlock) / kPanel;
  tiles_ = allocate_host(bytes_of(type_, panels * steps_ * kTileElements));
  if (type_ == DType::kE4M3) scales_.assign(panels * steps_, 1.0F);
  parallel_ranges(setup.threads, panels, 16, [&](int64_t begin, int64_t end) {
    Packer packer(isa, setup.description, weights, *this);
    for (int64_t panel = begin; panel < end; ++panel) packer.pack(panel);
  });
}

BlockProduct PackedWeights::product_of(int64_t first_panel, int64_t panels) const {
  const int64_t tile = first_panel * steps_;
  return {address_of(tiles_).as<uint8_t>() + bytes_of(type_, tile * kTileElements),
          scales_.empty() ? nullptr : &scales_[tile], type_, steps_, panels};
}

}  // namespace engram::cpu
