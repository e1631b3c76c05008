#include "backends/cuda/projection/projection.hpp"

#include "backends/cuda/projection/upload.hpp"

namespace engram::cuda {
namespace {

// Where one way overtakes another, at the real shapes on an H100.
constexpr int64_t kStreamedFp8Tokens = 8;  // before a product in FP8
constexpr int64_t kWidenedTokens = 384;    // before panels
constexpr int64_t kWarmedTokens = 64;
constexpr int64_t kWarmedBytes = 13 << 20;
constexpr int64_t kPanelBytes = 64 << 20;

}  // namespace

Projection::Projection(Device& device, const LayerSetup& setup) : handle_(open_matmul(device)) {
  const LayerShape& shape = setup.constants.shape;
  const DType dtype = setup.constants.dtype;
  const Uploaded weights = upload_weights(device, setup);
  data_ = weights.data;
  scales_ = weights.scales;
  tensor_scale_ = weights.tensor_scale;
  multiplies_fp8_ = tensor_scale_ != 0 && device.multiplies_fp8() && dtype != DType::kF32;

  const std::vector<float>& bias = setup.description.bias;
  std::vector<uint8_t> rounded(bytes_of(dtype, bias.size()));
  for (size_t i = 0; i < bias.size(); ++i) store_float(dtype, rounded.data(), i, bias[i]);
  bias_ = device.constant(rounded);

  matrix_ = {data_.get(),
             static_cast<const float*>(scales_.get()),
             bias_.get(),
             shape.projected_width(),
             static_cast<int32_t>(shape.embed_width()),
             dtype};
  const Device::Scope scope(device);
  widens_ = can_widen_weights(matrix_);
}

bool Projection::is_streamed(int64_t tokens) const {
  if (tokens > kStreamedFp8Tokens && multiplies_fp8_) return false;
  return tokens <= most_streamed_tokens(matrix_);
}

bool Projection::is_widened(int64_t tokens) const { return widens_ && tokens <= kWidenedTokens; }

Warming Projection::warming(int64_t tokens) const {
  const int64_t stride = bytes_of(scales_ ? DType::kE4M3 : matrix_.dtype, matrix_.inputs);
  const int64_t bytes = std::min(stride, kWarmedBytes / matrix_.outputs) / 256 * 256;
  if (is_streamed(tokens) || tokens > kWarmedTokens || stride % 16 != 0 || bytes == 0) return {};
  return {static_cast<const uint8_t*>(matrix_.data), stride, static_cast<int32_t>(matrix_.outputs),
          static_cast<int32_t>(bytes)};
}

/// Equal panels, whose places in the output and the bias stay aligned.
int64_t Projection::panel_rows() const {
  const int64_t bytes = bytes_of(matrix_.dtype, matrix_.outputs * matrix_.inputs);
  const int64_t panels = ceil_div(bytes, kPanelBytes);
  return std::min(round_up(ceil_div(matrix_.outputs, panels), 256), matrix_.outputs);
}

int64_t Projection::scratch_bytes(int64_t tokens) const {
  if (is_streamed(tokens)) return 0;
  return kMatmulScratchBytes + (scales_ && !is_widened(tokens)
                                    ? bytes_of(matrix_.dtype, panel_rows() * matrix_.inputs)
                                    : 0);
}

void Projection::run(const ProjectionInput& input, uint8_t* out, uint8_t* scratch,
                     MatmulPlans& plans, const Stream& stream) const {
  if (is_streamed(input.tokens)) {
    return stream_weights(matrix_, input.rows, static_cast<int>(input.tokens), out, stream);
  }
  if (input.dtype != DType::kE4M3 && is_widened(input.tokens)) {
    return widen_weights(matrix_, input.rows, input.tokens, out, stream);
  }
  MatmulShape shape{input.tokens, matrix_.outputs, matrix_.inputs,  matrix_.outputs,
                    input.dtype,  matrix_.dtype,   bias_ != nullptr};
  MatmulArrays arrays{matrix_.data, input.rows, matrix_.bias, out, scratch, 1};
  if (input.dtype == DType::kE4M3) arrays.scale = input.scale * tensor_scale_;
  if (input.dtype == DType::kE4M3 || !scales_) return plans.run(handle_, shape, arrays, stream);

  uint8_t* panel = scratch + kMatmulScratchBytes;
  arrays.weights = panel;
  for (int64_t first = 0, rows = panel_rows(); first < matrix_.outputs; first += rows) {
    shape.outputs = std::min(rows, matrix_.outputs - first);
    const int64_t offset = bytes_of(matrix_.dtype, first);
    arrays.out = out + offset;
    if (bias_) arrays.bias = static_cast<const uint8_t*>(matrix_.bias) + offset;
    expand_weights(matrix_, first, shape.outputs, panel, stream);
    plans.run(handle_, shape, arrays, stream);
  }
}

}  // namespace engram::cuda
