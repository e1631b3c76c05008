#include "backends/cuda/gemm/projection.hpp"

#include "backends/cuda/gemm/upload.hpp"

namespace engram::cuda {
namespace {

// The heuristics. Each is where one choice overtakes another, at the real shapes on an H100.

// Past this many tokens, gemv on FP8 weights loses to sm90_fp8_weight_gemm and to an FP8 GEMM.
constexpr int64_t kFp8GemvTokens = 8;

// Past this many, dequantizing the weights once for cuBLASLt beats doing so for each 128 tokens.
constexpr int64_t kFp8WeightGemmTokens = 768;

// cuBLASLt does not overlap the fetch kernel, which therefore prefetches weights for it.
constexpr int64_t kCublasLtPrefetchTokens = 64;
constexpr int64_t kCublasLtPrefetchBytes = 13 << 20;

// The sm90 kernels do overlap it, but their first TMA loads come a microsecond after its start. A
// small prefetch uses DRAM in that gap. With more tokens, it would delay the fetch's own loads.
constexpr int64_t kSm90PrefetchTokens = 8;
constexpr int64_t kSm90PrefetchBytes = 4 << 20;

// The most dequantized weights in the scratch at a time.
constexpr int64_t kPanelBytes = 64 << 20;

}  // namespace

Projection::Projection(Device& device, const MixerSetup& setup)
    : handle_(open_matmul(device)), target_{device.compute_capability(), device.architecture()} {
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
}

bool Projection::takes_fp8(int64_t tokens) const {
  if (!multiplies_fp8_) return false;
  return supports_sm90_gemm(matrix_, target_) || tokens > kFp8GemvTokens || !supports_gemv(matrix_);
}

Projection::Kernel Projection::choose_kernel(const ProjectionInput& input) const {
  const bool fp8_rows = input.dtype == DType::kE4M3;
  const bool same_types = fp8_rows || !scales_;
  if (same_types && input.tokens <= kSm90GemmMaxTokens && supports_sm90_gemm(matrix_, target_)) {
    return Kernel::kSm90Gemm;
  }
  if (fp8_rows) return Kernel::kCublasLt;
  const bool has_mixed_input = supports_sm90_fp8_weight_gemm(matrix_, target_);
  if (input.tokens <= (has_mixed_input ? kFp8GemvTokens : kGemvMaxTokens) &&
      supports_gemv(matrix_)) {
    return Kernel::kGemv;
  }
  if (has_mixed_input && input.tokens <= kFp8WeightGemmTokens) return Kernel::kSm90Fp8WeightGemm;
  return Kernel::kCublasLt;
}

bool Projection::uses_tma_pipeline(const ProjectionInput& input) const {
  const Kernel kernel = choose_kernel(input);
  return kernel == Kernel::kSm90Gemm || kernel == Kernel::kSm90Fp8WeightGemm;
}

L2Prefetch Projection::warming(const ProjectionInput& input) const {
  const auto first = [&](int64_t total, int32_t nanoseconds) -> L2Prefetch {
    const int64_t stride = bytes_of(scales_ ? DType::kE4M3 : matrix_.dtype, matrix_.inputs);
    const int64_t bytes = std::min(stride, total / matrix_.outputs) / 256 * 256;
    if (stride % 16 != 0 || bytes == 0) return {};
    return {static_cast<const uint8_t*>(matrix_.data), stride,
            static_cast<int32_t>(matrix_.outputs), static_cast<int32_t>(bytes), nanoseconds};
  };
  if (uses_tma_pipeline(input) && input.tokens <= kSm90PrefetchTokens)
    return first(kSm90PrefetchBytes, 0);
  if (choose_kernel(input) != Kernel::kCublasLt || input.tokens > kCublasLtPrefetchTokens)
    return {};
  return first(kCublasLtPrefetchBytes, kL2PrefetchNanoseconds);
}

/// Equal panels, whose places in the output and the bias stay aligned.
int64_t Projection::panel_rows() const {
  const int64_t bytes = bytes_of(matrix_.dtype, matrix_.outputs * matrix_.inputs);
  const int64_t panels = ceil_div(bytes, kPanelBytes);
  return std::min(round_up(ceil_div(matrix_.outputs, panels), 256), matrix_.outputs);
}

int64_t Projection::scratch_bytes(int64_t tokens) const {
  // Any call may bring rows in the layer's dtype, even where it could bring FP8.
  const bool plain = choose_kernel({nullptr, tokens, matrix_.dtype}) == Kernel::kCublasLt;
  const bool fp8 =
      takes_fp8(tokens) && choose_kernel({nullptr, tokens, DType::kE4M3}) == Kernel::kCublasLt;
  const int64_t panel = scales_ ? bytes_of(matrix_.dtype, panel_rows() * matrix_.inputs) : 0;
  return (plain || fp8 ? kMatmulScratchBytes : 0) + (plain ? panel : 0);
}

bool Projection::run(ProjectionInput input, uint8_t* out, uint8_t* scratch, MatmulPlans& plans,
                     const Stream& stream) const {
  if (input.dtype == DType::kE4M3) input.scale *= tensor_scale_;
  const Kernel kernel = choose_kernel(input);
  switch (kernel) {
    case Kernel::kSm90Gemm: sm90_gemm(matrix_, input, out, stream); break;
    case Kernel::kGemv: gemv(matrix_, input, out, stream); break;
    case Kernel::kSm90Fp8WeightGemm: sm90_fp8_weight_gemm(matrix_, input, out, stream); break;
    case Kernel::kCublasLt: run_cublaslt(input, out, scratch, plans, stream); break;
  }
  return kernel != Kernel::kCublasLt;
}

void Projection::run_cublaslt(const ProjectionInput& input, uint8_t* out, uint8_t* scratch,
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
