#include "backends/cuda/gemm/projection.hpp"

#include "backends/cuda/gemm/upload.hpp"

namespace engram::cuda {
namespace {

// Where one way overtakes another, at the real shapes on an H100.
constexpr int kStreamedFp8Tokens = 8;    // before widening, or a product in FP8
constexpr int64_t kWidenedTokens = 768;  // before panels
constexpr int64_t kWarmedTokens = 64;
constexpr int64_t kWarmedBytes = 13 << 20;
// The rings start a microsecond after the fetch. With more tokens, that has no time to spare.
constexpr int64_t kBridgedTokens = 8;
constexpr int64_t kBridgedBytes = 4 << 20;
constexpr int64_t kPanelBytes = 64 << 20;

}  // namespace

Projection::Projection(Device& device, const MixerSetup& setup) : handle_(open_matmul(device)) {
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
  staged_tokens_ = most_staged_tokens(matrix_);
}

bool Projection::takes_fp8(int64_t tokens) const {
  return multiplies_fp8_ && (staged_tokens_ > 0 || tokens > streamed_tokens(true));
}

int Projection::streamed_tokens(bool has_rival) const {
  const int most = most_streamed_tokens(matrix_);
  return has_rival ? std::min(most, kStreamedFp8Tokens) : most;
}

Projection::Way Projection::way_for(const ProjectionInput& input) const {
  const bool in_fp8 = input.dtype == DType::kE4M3;
  if (input.tokens <= staged_tokens_ && (in_fp8 || !scales_)) return Way::kStaged;
  if (in_fp8) return Way::kLibrary;
  if (input.tokens <= streamed_tokens(widens_)) return Way::kStreamed;
  return widens_ && input.tokens <= kWidenedTokens ? Way::kWidened : Way::kLibrary;
}

bool Projection::uses_tma_pipeline(const ProjectionInput& input) const {
  const Way way = way_for(input);
  return way == Way::kStaged || way == Way::kWidened;
}

L2Prefetch Projection::warming(const ProjectionInput& input) const {
  const auto first = [&](int64_t total, int32_t nanoseconds) -> L2Prefetch {
    const int64_t stride = bytes_of(scales_ ? DType::kE4M3 : matrix_.dtype, matrix_.inputs);
    const int64_t bytes = std::min(stride, total / matrix_.outputs) / 256 * 256;
    if (stride % 16 != 0 || bytes == 0) return {};
    return {static_cast<const uint8_t*>(matrix_.data), stride,
            static_cast<int32_t>(matrix_.outputs), static_cast<int32_t>(bytes), nanoseconds};
  };
  if (uses_tma_pipeline(input) && input.tokens <= kBridgedTokens) return first(kBridgedBytes, 0);
  if (way_for(input) != Way::kLibrary || input.tokens > kWarmedTokens) return {};
  return first(kWarmedBytes, kL2PrefetchNanoseconds);
}

/// Equal panels, whose places in the output and the bias stay aligned.
int64_t Projection::panel_rows() const {
  const int64_t bytes = bytes_of(matrix_.dtype, matrix_.outputs * matrix_.inputs);
  const int64_t panels = ceil_div(bytes, kPanelBytes);
  return std::min(round_up(ceil_div(matrix_.outputs, panels), 256), matrix_.outputs);
}

int64_t Projection::scratch_bytes(int64_t tokens) const {
  // Which rows come is up to each call.
  const bool plain = way_for({nullptr, tokens, matrix_.dtype}) == Way::kLibrary;
  const bool fp8 = takes_fp8(tokens) && way_for({nullptr, tokens, DType::kE4M3}) == Way::kLibrary;
  const int64_t panel = scales_ ? bytes_of(matrix_.dtype, panel_rows() * matrix_.inputs) : 0;
  return (plain || fp8 ? kMatmulScratchBytes : 0) + (plain ? panel : 0);
}

bool Projection::run(ProjectionInput input, uint8_t* out, uint8_t* scratch, MatmulPlans& plans,
                     const Stream& stream) const {
  if (input.dtype == DType::kE4M3) input.scale *= tensor_scale_;
  const Way way = way_for(input);
  switch (way) {
    case Way::kStaged: sm90_gemm(matrix_, input, out, stream); break;
    case Way::kStreamed: gemv(matrix_, input, out, stream); break;
    case Way::kWidened: sm90_fp8_weight_gemm(matrix_, input, out, stream); break;
    case Way::kLibrary: run_library(input, out, scratch, plans, stream); break;
  }
  return way != Way::kLibrary;
}

void Projection::run_library(const ProjectionInput& input, uint8_t* out, uint8_t* scratch,
                             MatmulPlans& plans, const Stream& stream) const {
  MatmulShape shape{input.tokens, matrix_.outputs, matrix_.inputs,  matrix_.outputs,
                    input.dtype,  matrix_.dtype,   bias_ != nullptr};
  MatmulArrays arrays{matrix_.data, input.rows, matrix_.bias, out, scratch, input.scale};
  if (input.dtype == DType::kE4M3 || !scales_) return plans.run(handle_, shape, arrays, stream);

  uint8_t* panel = scratch + kMatmulScratchBytes;
  arrays.weights = panel;
  for (int64_t first = 0, rows = panel_rows(); first < matrix_.outputs; first += rows) {
    shape.outputs = std::min(rows, matrix_.outputs - first);
    const int64_t offset = bytes_of(matrix_.dtype, first);
    arrays.out = out + offset;
    if (bias_) arrays.bias = static_cast<const uint8_t*>(matrix_.bias) + offset;
    dequantize_weights(matrix_, first, shape.outputs, panel, stream);
    plans.run(handle_, shape, arrays, stream);
  }
}

}  // namespace engram::cuda
