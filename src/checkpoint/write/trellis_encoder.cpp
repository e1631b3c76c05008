#include "checkpoint/write/trellis_encoder.hpp"

#include <cfloat>

#include "checkpoint/stored_tensor.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

// A row is searched for at a root mean square that leaves its largest values among enough of the
// codebook's. Finer codes need more room. Both were tuned on normal rows and on GPT-2's embedding.
constexpr float kBestRms[] = {0, 0, 1.0F, 0.96F, 0.94F, 0.92F, 0.9F, 0.88F, 0.86F};  // by bits
constexpr float kEdge = 2.9F;  // beyond which the codebook is too sparse to count on

/// A larger scale reaches further, and makes every other value coarser. This finds the scale s of
/// the least sum of (|x| - kEdge s)^2 over the values beyond the edge, plus width * (noise * s)^2.
float search_scale(const std::vector<float>& row, int bits) {
  double squares = 0;
  for (const float x : row) squares += double{x} * x;
  const auto width = static_cast<double>(row.size());
  const double noise = std::exp2(-bits);
  double scale = std::sqrt(squares / width) / kBestRms[bits];
  for (;;) {
    double beyond = 0;
    double count = 0;
    for (const float x : row) {
      if (std::abs(x) > kEdge * scale) beyond += std::abs(x), ++count;
    }
    const double better = kEdge * beyond / (kEdge * kEdge * count + width * noise * noise);
    if (better <= scale) break;
    scale = better;
  }
  // As it will be stored, since the smallest float16 are coarse.
  return std::max(to_float(from_float<F16>(static_cast<float>(scale))), 0x1p-24F);
}

const std::vector<float>& codebook() {
  static const auto& values = *[] {
    auto* all = new std::vector<float>(trellis::kStates);
    for (uint32_t state = 0; state < trellis::kStates; ++state)
      (*all)[state] = trellis::value_of(state);
    return all;
  }();
  return values;
}

}  // namespace

void fit_trellis(StoredMatrix& table, const Survey& survey, std::span<const int64_t> offsets) {
  // Only values that float16 cannot serve get a tensor scale, which exllamav3 does not have.
  RowFormat& format = table.format;
  if (survey.largest > 0 && (survey.largest < 0x1p-12F || survey.largest > 0x1p13F)) {
    format.scale = std::max(std::ldexp(1.0F, std::ilogb(survey.largest) - 12), FLT_MIN);
  }
  const int64_t heads = std::ssize(offsets);
  const StoredTensor bias = allocate_tensor("", DType::kF16, {heads, format.width});
  for (size_t i = 0; i < survey.means.size(); ++i) {
    bias.extent.data.as<F16>()[i] =
        from_float<F16>(static_cast<float>(survey.means[i] / format.scale));
  }
  const StoredTensor firsts = allocate_tensor("", DType::kI64, {heads});
  std::ranges::copy(offsets, firsts.extent.data.as<int64_t>());

  const auto constants = std::make_shared<FormatConstants>();
  for (const StoredTensor& tensor : {bias, firsts}) {
    constants->tensors.push_back(Tensor::dense(tensor.extent.data, tensor.dtype, tensor.shape));
    constants->owners.push_back(tensor.extent.owner);
  }
  set_constants(table, constants, "the target");
}

void TrellisBatch::remove_bias(const RowFormat& format, const float* values, int64_t id) {
  const float* bias = trellis::bias_of(format, id);
  const float inverse = 1 / format.scale;  // of a power of two
  rest_.resize(format.width);
  for (size_t i = 0; i < rest_.size(); ++i) rest_[i] = values[i] * inverse - bias[i];
}

void TrellisBatch::add(const RowFormat& format, const float* values, int64_t id) {
  remove_bias(format, values, id);
  const float inverse = 1 / search_scale(rest_, format.bits);
  for (float& x : rest_)
    x = std::clamp(x * inverse, -trellis::kLargestValue, trellis::kLargestValue);
  targets_.insert(targets_.end(), rest_.begin(), rest_.end());
}

void TrellisBatch::search(const RowFormat& format, trellis::Search& search, int worker) {
  codes_.resize(targets_.size());
  search.run(targets_.data(), std::ssize(targets_) / format.width, codes_.data(), worker);
}

void TrellisBatch::encode(const RowFormat& format, int64_t index, const float* values,
                          const WritableRow& row) {
  remove_bias(format, values, row.id);
  const int width = format.width;
  const int bits = format.bits;
  const uint8_t* codes = &codes_[index * width];
  uint32_t state = 0;
  for (int i = width - trellis::codes_in_state(bits); i < width; ++i) {
    state = trellis::next_state(state, bits, codes[i]);
  }
  const float* book = codebook().data();
  uint8_t* out = row.plane[kCodes] + trellis::kScaleBytes;
  uint32_t pending = 0;
  int pending_bits = 0;
  double along = 0;
  double squares = 0;
  for (int i = 0; i < width; ++i) {
    state = trellis::next_state(state, bits, codes[i]);
    along += book[state] * rest_[i];
    squares += book[state] * book[state];
    pending |= uint32_t{codes[i]} << pending_bits;
    pending_bits += bits;
    if (pending_bits < 8) continue;
    *out++ = static_cast<uint8_t>(pending);
    pending >>= 8;
    pending_bits -= 8;
  }
  // The scale of the least error for these codes.
  store_float(DType::kF16, row.plane[kCodes], 0,
              squares > 0 ? static_cast<float>(along / squares) : 0);
}

}  // namespace engram
